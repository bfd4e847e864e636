"""Turning a source into embedded tracklets. This uses no database, and its results can be pickled.

So any process can extract. `writer.py` commits the results, and needs no model.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from PIL import Image

from reidmix.detection.detectors import Detector, detect_people
from reidmix.gallery.cameras.redaction import Redactor, fill_masks, trim_time_span
from reidmix.gallery.indexing.discovery import is_scene, may_be_scene
from reidmix.matching.similarity import FloatArray
from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.boxes import xyxy_to_xywh
from reidmix.media.images import ImageLike
from reidmix.media.regions import NO_REGIONS, CameraRegions
from reidmix.media.tensors import resize_image
from reidmix.media.tracklets import TrackBoxes, TrackletBatch, read_tracklets
from reidmix.media.video import Video
from reidmix.models.encoder import Encoder
from reidmix.storage.blobs import Blob, Crop, encode_crop
from reidmix.storage.records import FrameSize
from reidmix.tracking.tracker import Tracker
from reidmix.tracking.videos import track_video

_NO_VECTORS = np.empty((0, 0), np.float32)


class EmbeddedTracklet(NamedTuple):
    """A track, an untracked box, or a person in an image."""

    crops: Sequence[Crop]
    vectors: FloatArray  # a unit vector for each crop
    rows: BoxRows | None = None  # its box in every frame; None in an image
    time_span: tuple[float, float] = (0, 0)  # first and last
    frame_fingerprints: Sequence[bytes] = ()  # of each crop's whole frame
    frame_jpeg: bytes | None = None  # one whole frame, if there is no file to return to
    is_motionless: bool = False

    @property
    def track_id(self) -> int:
        return UNTRACKED if self.rows is None else int(self.rows["track"][0])


class EmbeddedChunk(NamedTuple):
    """Tracklets to commit together. One that has not ended may come again in a later chunk, longer."""

    tracklets: list[EmbeddedTracklet]
    model_name: str  # of the gallery's model file that embedded them
    resume_frame: int = 0  # from which tracking can continue after an interruption
    frame_size: FrameSize | None = None  # None for images
    regions: CameraRegions = NO_REGIONS  # that were applied to the tracklets


class PersonImage(NamedTuple):
    crop: Crop
    image: Image.Image  # at the model's size, so that a batch of large photos takes little memory


class TrackletEmbedder:
    """Embeds one source's tracklets. A crop that was also in the previous chunk is not embedded again."""

    def __init__(self, model_name: str, get_encoder: Callable[[], Encoder]) -> None:
        self.model_name, self._get_encoder = model_name, get_encoder
        self._previous_vectors: dict[bytes, FloatArray] = {}

    def embed_chunk(self, chunk: TrackletBatch, frame_size: FrameSize, regions: CameraRegions) -> EmbeddedChunk:
        """`regions` are those with which `chunk` was extracted."""
        tracklets, images = [], list[ImageLike]()
        for tracklet in chunk.tracklets:
            crops = [Crop(encode_crop(shot.image), shot.frame, shot.second, shot.box) for shot in tracklet.crops]
            fingerprints = [shot.fingerprint for shot in tracklet.crops]
            tracklets.append(
                EmbeddedTracklet(
                    crops,
                    _NO_VECTORS,
                    tracklet.rows,
                    tracklet.time_span,
                    fingerprints,
                    tracklet.frame_jpeg,
                    tracklet.is_motionless,
                )
            )
            images += [shot.image for shot in tracklet.crops]
        return self._add_vectors(
            EmbeddedChunk(tracklets, self.model_name, chunk.resume_frame, frame_size, regions), images
        )

    def embed_people(self, people: Sequence[PersonImage]) -> EmbeddedChunk:
        tracklets = [EmbeddedTracklet([person.crop], _NO_VECTORS) for person in people]
        return self._add_vectors(EmbeddedChunk(tracklets, self.model_name), [person.image for person in people])

    def embed_again(self, chunk: EmbeddedChunk) -> EmbeddedChunk:
        """Embed the JPEG crops of a chunk that another model embedded."""
        jpegs = [crop.jpeg for tracklet in chunk.tracklets for crop in tracklet.crops]
        return self._add_vectors(chunk, jpegs)

    def apply_regions(self, chunk: EmbeddedChunk, regions: CameraRegions) -> EmbeddedChunk:
        """Apply the regions that a camera got after `chunk` was extracted, and embed the crops that this changes."""
        new_masks = tuple(mask for mask in regions.privacy_masks if mask not in chunk.regions.privacy_masks)
        redactor = Redactor(regions, new_masks, cast(FrameSize, chunk.frame_size))
        tracklets = [redacted for tracklet in chunk.tracklets if (redacted := _redact_tracklet(tracklet, redactor))]
        return self.embed_again(chunk._replace(tracklets=tracklets, regions=regions))

    def find_people(
        self, image: Image.Image, get_detector: Callable[[], Detector], regions: CameraRegions
    ) -> list[PersonImage]:
        """Return the image itself if it is a crop, or else whoever the detector finds in it outside `regions`."""

        def build_person(crop: Image.Image, box: list[float] | None) -> PersonImage:
            return PersonImage(Crop(encode_crop(crop), box=box), resize_image(crop, self._get_encoder().size))

        if not may_be_scene(image):
            return [build_person(image, None)]
        image = fill_masks(image, regions.privacy_masks)
        if len(boxes := detect_people(image, get_detector())) or is_scene(image):
            boxes = boxes[~regions.find_excluded_boxes(boxes, *image.size)]
            return [build_person(image.crop(tuple(box.tolist())), xyxy_to_xywh(box).tolist()) for box in boxes]
        (is_excluded,) = regions.find_excluded_boxes(np.array([[0.0, 0, *image.size]]), *image.size)
        return [] if is_excluded else [build_person(image, None)]

    def _add_vectors(self, chunk: EmbeddedChunk, images: Sequence[ImageLike]) -> EmbeddedChunk:
        """`images` are those of the tracklets' crops, in order."""
        tracklets = chunk.tracklets
        image_by_jpeg = dict(zip((crop.jpeg for tracklet in tracklets for crop in tracklet.crops), images, strict=True))
        vectors = {jpeg: self._previous_vectors[jpeg] for jpeg in image_by_jpeg.keys() & self._previous_vectors.keys()}
        if new_jpegs := [jpeg for jpeg in image_by_jpeg if jpeg not in vectors]:
            vectors |= zip(
                new_jpegs, self._get_encoder().embed([image_by_jpeg[jpeg] for jpeg in new_jpegs]), strict=True
            )
        self._previous_vectors = vectors
        embedded = [
            t._replace(vectors=np.array([vectors[crop.jpeg] for crop in t.crops], np.float32)) for t in tracklets
        ]
        return chunk._replace(tracklets=embedded, model_name=self.model_name)


def _redact_tracklet(tracklet: EmbeddedTracklet, redactor: Redactor) -> EmbeddedTracklet | None:
    """Return None if it is excluded. The caller must embed the result again."""
    blob = Blob(tracklet.crops, [rows := cast(BoxRows, tracklet.rows)], tracklet.frame_jpeg)
    if redactor.is_excluded(blob):
        return None
    if not redactor.needs_redaction(blob):
        return tracklet
    crops, (kept_rows,), frame_jpeg = redactor.redact_blob(blob)
    fingerprints = dict(zip((crop.frame for crop in tracklet.crops), tracklet.frame_fingerprints, strict=True))
    return tracklet._replace(
        crops=crops,
        rows=kept_rows,
        time_span=trim_time_span(tracklet.time_span, rows, kept_rows),
        frame_fingerprints=[fingerprints[crop.frame] for crop in crops],
        frame_jpeg=frame_jpeg,
    )


def extract_tracklets(
    video: Video,
    embedder: TrackletEmbedder,
    tracks: Tracker | Sequence[TrackBoxes],
    first_frame: int = 1,
    regions: CameraRegions = NO_REGIONS,
) -> Iterator[EmbeddedChunk]:
    """Decode `video` once. `tracks` is a tracker, which starts at `first_frame`, or the tracks of a box file.

    The tracks of a box file must have no boxes that `regions` exclude.
    """
    video.privacy_masks = regions.privacy_masks
    if isinstance(tracks, Tracker):
        tracks.regions = regions
    chunks = track_video(video, tracks, first_frame) if isinstance(tracks, Tracker) else read_tracklets(video, tracks)
    return (embedder.embed_chunk(chunk, FrameSize(video.width, video.height), regions) for chunk in chunks)
