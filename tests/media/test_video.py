"""Decoding of frames and timestamps from camera files, and time parsing."""

import time
from datetime import UTC, date, datetime
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from reidmix import InputError, Video
from reidmix.media.times import format_time, parse_filename_time, parse_time
from support.synthetic_video import HEIGHT, WIDTH, make_person_crop, write_video_with_boxes


def encode_video(
    path,
    pts_values,
    container_format="mpegts",
    codec="mpeg2video",
    skipped_packets=0,
    damaged_packet=None,
    configure_stream=lambda stream: None,
):
    """Write one frame at each of `pts_values`, in tenths of a second. Its top left quadrant is bright."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:24, :32] = 250
    with av.open(str(path), "w", container_format) as container:
        stream = container.add_stream(codec, 10, options={"g": "5", "bf": "0"})
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        configure_stream(stream)
        packets = []
        for pts in pts_values:
            (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = pts
            packets += stream.encode(frame)
        packets = [*packets, *stream.encode()][skipped_packets:]
        container.mux(packets)
    if damaged_packet:
        with av.open(str(path)) as container, path.open("r+b") as file:
            packet = list(container.demux())[damaged_packet]
            file.seek(packet.pos)
            file.write(b"\xff" * packet.size)
    return path


def read_timestamps(path, **options):
    return [frame.second for frame in Video(path, **options)]


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_frames_are_rotated_and_numbered_from_one(tmp_path, rotation):
    video = Video(write_video_with_boxes(tmp_path, "http:a b", [(1, 0, 3, 3, 50)], 6, rotation)[0])
    assert len(video) == 6
    assert video.width == WIDTH
    assert video.height == HEIGHT
    assert [frame.second for frame in video] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
    assert [
        frame.number
        for frame in video
        if np.abs(frame.rgb()[20:100, 53:85] - make_person_crop(0).astype(int)).mean() < 15
    ] == [3]


@pytest.mark.parametrize(("flips", "corner"), [((True, False), (0, -1)), ((False, True), (-1, 0))])
def test_display_matrix_flip_is_applied(tmp_path, flips, corner):
    path = encode_video(
        tmp_path / "a.mp4", [0], "mp4", "mpeg4", configure_stream=lambda stream: stream.set_display_rotation(0, *flips)
    )
    assert next(iter(Video(path))).rgb()[corner].min() > 200


def test_crop_corrects_pixel_aspect_ratio(tmp_path):
    def set_wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frame = next(iter(Video(encode_video(tmp_path / "a.mp4", [0], "mp4", "mpeg4", configure_stream=set_wide_pixels))))
    assert frame.crop(np.array([0, 0, 10, 40])).size == (20, 40)


def test_timestamps_with_missing_key_frame_and_gap(tmp_path):
    path = encode_video(tmp_path / "a.ts", [*range(10), *range(6000, 6003)], codec="h264", skipped_packets=2)
    assert read_timestamps(path) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 599.5, 599.6, 599.7])


def test_timestamps_continue_after_reset(tmp_path, caplog):
    segments = [
        encode_video(tmp_path / f"{first_pts}.ts", range(first_pts, first_pts + 10)).read_bytes()
        for first_pts in (9000, 0)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(segments))
    assert read_timestamps(tmp_path / "a.ts") == pytest.approx(np.arange(20) / 10)
    assert "timestamps decrease at frame 11" in caplog.text


def test_default_frame_rate_warns_and_fps_overrides_it(tmp_path, caplog):
    path = encode_video(tmp_path / "a.mjpeg", range(3), "mjpeg", "mjpeg")
    assert read_timestamps(path, fps=5) == [0, 0.2, 0.4]
    assert caplog.text == ""
    assert read_timestamps(path) == [0, 0.04, 0.08]
    assert "assuming 25 fps" in caplog.text


def test_damaged_packet_is_skipped(tmp_path, caplog):
    timestamps = read_timestamps(encode_video(tmp_path / "a.mp4", range(15), "mp4", "h264", damaged_packet=4))
    assert timestamps == pytest.approx([n / 10 for n in range(15) if n != 4])
    assert "damaged" in caplog.text


def test_image_directory_is_read_as_video(tmp_path):
    (tmp_path / "img1").mkdir()
    for number in (10, 2, 1):
        Image.new("RGB", (64, 48), (number,) * 3).save(tmp_path / "img1" / f"{number}.png")
    assert [(frame.second, frame.rgb()[0, 0, 0]) for frame in Video(tmp_path / "img1")] == [
        (0, 1),
        (0.04, 2),
        (0.08, 10),
    ]
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nimDir=img1\nframeRate=10\n")
    assert read_timestamps(tmp_path) == read_timestamps(tmp_path / "img1") == [0, 0.1, 0.2]


def test_error_names_invalid_video_file(tmp_path):
    video, _ = write_video_with_boxes(tmp_path, "whole", [])
    (tmp_path / "truncated.mp4").write_bytes(video.read_bytes()[:2000])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    for name in ("truncated.mp4", "list.mp4"):
        with pytest.raises(InputError, match=f"{name}: unreadable video"):
            Video(tmp_path / name)
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(InputError, match=r"empty\.mp4: the file is empty"):
        Video(tmp_path / "empty.mp4")


def test_non_utf8_metadata_is_accepted(tmp_path):
    video, _ = write_video_with_boxes(tmp_path, "door", [])
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", "Caméra porte".encode("latin-1")))
    assert len(Video(video)) == 30


class TestTimes:
    @pytest.fixture(autouse=True)
    def _central_european_timezone(self, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
            time.tzset()
            yield
        time.tzset()

    @pytest.mark.parametrize(
        "value",
        ["2026-03-01 08.30", "2026-3-1 8:30", "2026/03/01 07:30 UTC", "20260301T0830", datetime(2026, 3, 1, 8, 30)],
    )
    def test_parse_time_accepts_common_formats(self, value):
        assert parse_time(value) == datetime(2026, 3, 1, 7, 30, tzinfo=UTC)

    @pytest.mark.parametrize("day", ["2026-03-01", date(2026, 3, 1)])
    def test_date_resolves_to_start_or_end_of_day(self, day):
        assert (
            format_time(parse_time(day), parse_time(day, end_of_day=True)) == "2026-03-01 00:00:00 to 23:59:59 +01:00"
        )

    @pytest.mark.parametrize("value", ["2026-10-25T02:30", "2026-03-29T02:30"])
    def test_parse_time_rejects_daylight_saving_transition(self, value):
        with pytest.raises(InputError, match=r"daylight saving.*\+01:00"):
            parse_time(value)

    @pytest.mark.parametrize(
        "name", ["door_20260301_083000", "2026-03-01 08.30.00", "ch1_20260301083000_20260301093000"]
    )
    def test_parse_filename_time_accepts_common_formats(self, name):
        assert parse_filename_time(f"{name}.mp4") == datetime(2026, 3, 1, 8, 30)
