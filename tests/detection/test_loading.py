import hashlib
import io
import os
import re
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image

from reidmix import Gallery, InputError
from reidmix.data.synthetic import SITES, generate_person
from reidmix.data.synthetic_video import Trajectory, draw_frames
from reidmix.detection import loading
from reidmix.detection.loading import load_detector
from reidmix.detection.ssd import INTEL_MODEL_NAME
from reidmix.jobs.demo import run_search_demo
from reidmix.media.boxes import compute_iou
from reidmix.media.frames import Frame
from reidmix.media.video import Video
from reidmix.models.header import resolve_model_path
from reidmix.runtime.device_config import DeviceConfig
from support.detectors import write_openvino_detector
from support.synthetic_video import write_video_with_boxes


@pytest.fixture
def intel_files(tmp_path, monkeypatch):
    """The files that the mocked Intel host serves, by URL."""
    content_by_url = {}

    def urlopen(url, timeout):
        if url not in content_by_url:
            raise URLError("no route")
        return io.BytesIO(content_by_url[url])

    monkeypatch.setenv("REIDMIX_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(loading, "urlopen", urlopen)
    return content_by_url


def test_openvino_detector_takes_bgr_and_returns_person_boxes_in_pixels(tmp_path):
    detector = load_detector(write_openvino_detector(tmp_path / "tiny.xml"), DeviceConfig(precision="fp32"))
    boxes, scores = detector(Frame.from_array(np.full((80, 200, 3), (204, 0, 0), np.uint8)))
    assert boxes.tolist() == [[50, 10, 100, 70]]
    assert scores.tolist() == [pytest.approx(0.8, abs=0.01)]
    assert not len(detector(Frame.from_array(np.full((80, 200, 3), (0, 0, 204), np.uint8))).boxes)


@pytest.mark.parametrize("release_index", [0, 1])
def test_intel_detector_is_downloaded_once_from_either_release(intel_files, tmp_path, monkeypatch, release_index):
    write_openvino_detector(tmp_path / f"{INTEL_MODEL_NAME}.xml")
    paths, url = list(tmp_path.glob(f"{INTEL_MODEL_NAME}.*")), list(loading.INTEL_RELEASES)[release_index]
    intel_files.update({f"{base}/{path.name}": path.read_bytes() for base in loading.INTEL_RELEASES for path in paths})
    with pytest.raises(InputError, match=r"checksum.*Copy https://.* to .*home/detectors"):
        load_detector(INTEL_MODEL_NAME, DeviceConfig())
    assert not (tmp_path / "home").exists()

    algorithm = loading.INTEL_RELEASES[url][0]
    checksums = {path.suffix: hashlib.new(algorithm, path.read_bytes()).hexdigest() for path in paths}
    monkeypatch.setitem(loading.INTEL_RELEASES, url, (algorithm, checksums))
    load_detector(None, DeviceConfig())
    intel_files.clear()
    assert load_detector(None, DeviceConfig()).name == INTEL_MODEL_NAME
    os.truncate(tmp_path / "home/detectors" / f"{INTEL_MODEL_NAME}.bin", 9)
    with pytest.raises(InputError, match=r"0202\.xml: unsupported detector, or its \.bin is truncated"):
        load_detector(None, DeviceConfig())


def test_files_that_the_user_supplies_need_no_checksum(tmp_path):
    write_openvino_detector(tmp_path / f"{INTEL_MODEL_NAME}.xml")
    assert load_detector(tmp_path, DeviceConfig()).name == INTEL_MODEL_NAME


@pytest.mark.pretrained
def test_int8_detr_agrees_with_fp32_and_a_batch_with_single_images():
    walks = [Trajectory(generate_person(np.random.default_rng(seed)), 0, (200 * seed, 300), (0, 0)) for seed in (1, 2)]
    image = np.asarray(next(draw_frames(SITES[0], walks, 1))[0])[:352, :512]
    images = [image, np.ascontiguousarray(image[:, ::-1])]
    int8, fp32 = (load_detector(loading.FALLBACK_MODEL_NAME, DeviceConfig("cpu", p)).network for p in ("auto", "fp32"))
    for quantized, exact in zip(int8.detect_images(images), fp32._batcher(images), strict=True):
        expected = exact.boxes[exact.scores > 0.7]
        assert len(expected) == 2
        assert 0.9 < compute_iou(expected[:, None], quantized.boxes[quantized.scores > 0.5]).max(1).min() < 0.99999


def test_track_command_writes_rows_and_annotated_video(command, tmp_path):
    for index in range(12):
        Image.new("RGB", (200, 80), (220, 9 * index, 0)).save(tmp_path / f"{index}.png")
    options = ("--detector", write_openvino_detector(tmp_path / "tiny.xml"), "--fps", 25, "--video", tmp_path / "a.mp4")
    assert command("track", tmp_path, "--out", tmp_path / "a.txt", *options)[0] == 0
    assert np.loadtxt(tmp_path / "a.txt", delimiter=",")[:, :6].tolist() == [
        [n, 1, 50, 10, 50, 60] for n in range(1, 13)
    ]
    frames = list(Video(tmp_path / "a.mp4"))
    assert len(frames) == 12
    assert frames[-1].second == 0.44
    assert frames[0].rgb()[50, 50, 1] > 90 > frames[0].rgb()[50, 75, 1]


def test_index_reports_sources_without_people_and_unreadable_videos(command, fitted, tmp_path):
    write_video_with_boxes(tmp_path / "sources", "one-frame", [], frame_count=1)
    write_video_with_boxes(tmp_path / "sources", "hall", [])
    (tmp_path / "sources/bad.mp4").write_bytes(b"not a video")
    Image.new("RGB", (3840, 2160)).save(tmp_path / "sources/night.png")
    options = ("--model", fitted, "--detector", write_openvino_detector(tmp_path / "tiny.xml"))
    status, stdout, stderr = command("index", tmp_path / "g", tmp_path / "sources", *options)
    assert status == 1
    assert len(Gallery(tmp_path / "g")) == 0
    assert re.search(r"Nobody was found in .*night.png, .*hall.mp4, .*one-frame.mp4", stdout)
    assert "bad.mp4: unreadable video" in stderr


@pytest.mark.pretrained
def test_demo_falls_back_to_detr_when_intel_host_is_unreachable(intel_files, tmp_path, caplog, open_page):
    result = run_search_demo(tmp_path, resolve_model_path("fast"))
    assert re.search(r"Cannot download .* to .*detectors\. Falling back to facebook/detr-resnet-50", caplog.text)
    assert {(match.camera, match.start.second // 20) for match in result.matches[:3]} == {
        ("gate", 0),
        ("hall", 1),
        ("platform", 2),
    }
    assert result.matches[2].similarity > result.matches[3].similarity + 0.03
    assert open_page(tmp_path / "search.html").locator("figure").count() == 5

    figures = [generate_person(np.random.default_rng(seed)) for seed in (1, 2)]
    walks = [Trajectory(figure, 0, (150 + 300 * index, 300), (0, 0)) for index, figure in enumerate(figures)]
    next(draw_frames(SITES[0], walks, 1))[0].save(image_path := tmp_path / "scene.png")
    gallery = Gallery(tmp_path / "gallery")
    assert gallery.index(image_path).added == 2
    with pytest.raises(InputError, match=r"shows 2 people. Which one\?.*\n  --box 1\d\d,"):
        gallery.search(image_path)
    top_match = gallery.search(image_path, choose=lambda _, boxes: 1)[0].matches[0]
    assert top_match.path == str(image_path)
    assert 380 < top_match.box[0] < 450
