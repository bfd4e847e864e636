"""Drawn videos and photos for the tests of camera regions, fixed objects and repeated detection."""

import io
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.media.images import read_image
from reidmix.storage.repositories import embeddings, models, sightings
from support.detectors import GroundTruthDetector
from support.galleries import list_sighting_ids, read_blobs
from support.synthetic_video import FRAME_RATE, HEIGHT, WIDTH, make_person_crop

TOP_MASK = (0, 0, 1, 1 / 3)  # covers the top quarter of every figure
LEFT_HALF, RIGHT_HALF = (0, 0, 0.5, 1), (0.5, 0, 1, 1)


class Figure(NamedTuple):
    pixels: np.ndarray  # 80 × 32
    left: int  # in frame 1
    speed: int = 1  # pixels per frame
    frames: tuple[int, int] = (1, 10_000)


LEFT_WALKER, RIGHT_WALKER = Figure(make_person_crop(0), 20), Figure(make_person_crop(1), 200)


def build_rows(figures, frame_count=20):
    """Return the box rows of `figures`, whose track ids count from 1."""
    rows = [
        (number, track_id, (figure.left + figure.speed * (number - 1), 20, 32, 80), 1, 1)
        for number in range(1, frame_count + 1)
        for track_id, figure in enumerate(figures, 1)
        if figure.frames[0] <= number <= figure.frames[1]
    ]
    return np.array(rows, BOX_ROW_DTYPE)


def draw_frames(figures, frame_count=20, gain=1.0, seed=0):
    """Yield each frame with its box rows. `seed` makes the content differ from that of another recording."""
    rows, rng = build_rows(figures, frame_count), np.random.default_rng(seed)
    for number in range(1, frame_count + 1):
        pixels = np.full((HEIGHT, WIDTH, 3), 110.0)
        pixels[104:, :32] = rng.integers(0, 256)
        for row in (frame_rows := rows[rows["frame"] == number]):
            left = int(row["box"][0])
            pixels[20:100, left : left + 32] = figures[row["track"] - 1].pixels
        yield (gain * pixels).clip(0, 255).astype(np.uint8), frame_rows


def write_scene_video(path, figures, frame_count=20, gain=1.0, seed=0):
    """Write the video, and its box file beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", FRAME_RATE, options={"b": "2M"}, width=WIDTH, height=HEIGHT)
        for pixels, _ in draw_frames(figures, frame_count, gain, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    lines = [[row["frame"], row["track"], *row["box"]] for row in build_rows(figures, frame_count)]
    path.with_suffix(".txt").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def write_scene_photo(path, figures):
    Image.fromarray(next(draw_frames(figures))[0]).save(path)
    return path


def index_with_boxes(gallery, path, **options):
    return gallery.index(path, boxes=path.with_suffix(".txt"), **{"model": "fast", "camera": "door"} | options)


def install_detector(gallery, figures, name="custom", key=None, frame_count=20):
    """Make `gallery` use a detector that finds `figures` when it is asked for the detector `key`."""
    detector = gallery.model_cache.detectors[key] = GroundTruthDetector(build_rows(figures, frame_count), noise=0)
    detector.name = name
    return detector


def list_sightings(gallery):
    with gallery.database.read() as transaction:
        return sorted(sightings.list_sightings(transaction, list_sighting_ids(gallery)), key=lambda s: s.id)


def list_sides(gallery):
    """Return "left" or "right" for each stored sighting, in order of id."""
    return ["left" if blob.crops[0].box[0] < WIDTH / 2 else "right" for blob in read_blobs(gallery).values()]


def has_top_mask(image, fraction):
    """Return whether the top `fraction` of an image is black, apart from its edge, and the rest is not."""
    pixels = np.asarray(read_image(image))
    row = round(fraction * len(pixels))
    return np.percentile(pixels[: row - 4], 90) < 16 and pixels[row + 4 :].mean() > 30


def decode_frames(clip):
    with av.open(io.BytesIO(clip)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_top_is_masked(gallery, sighting_count):
    """Assert that `TOP_MASK` is black in every stored image, and that the embeddings are those of these crops."""
    blobs = read_blobs(gallery)
    assert len(blobs) == sighting_count
    with gallery.database.read() as transaction:
        vectors = embeddings.read_vectors(transaction, models.get_active_model(transaction), list(blobs))
    for blob, vector in zip(blobs.values(), vectors, strict=True):
        assert all(has_top_mask(crop.jpeg, 1 / 4) for crop in blob.crops)
        assert blob.frame_jpeg is None or has_top_mask(blob.frame_jpeg, 1 / 3)
        expected = gallery.encoder.embed([crop.jpeg for crop in blob.crops]).mean(0)
        assert vector @ expected / np.linalg.norm(vector) / np.linalg.norm(expected) > 0.998
