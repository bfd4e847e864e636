"""Reading the photos of a search or an erasure, and finding the person in each."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from reidmix.detection.detectors import detect_people
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.gallery.indexing.discovery import MAX_CROP_ASPECT, is_scene, may_be_scene
from reidmix.gallery.model_cache import ModelCache
from reidmix.matching.similarity import FloatArray
from reidmix.media.boxes import clip_boxes, validate_boxes, xywh_to_xyxy, xyxy_to_xywh
from reidmix.media.images import Channels, ImageLike, compute_content_hash, read_image
from reidmix.media.tensors import Size, resize_image
from reidmix.storage.blobs import encode_crop
from reidmix.storage.database import Database
from reidmix.storage.repositories import models

MIN_CROP_SIZE = (6, 12)  # width and height in pixels
# Given a photo's name and the boxes (left, top, width, height) of the people in it, returns the index of one.
type ChoosePerson = Callable[[str, list[list[float]]], int | None]


class Photo(NamedTuple):
    name: str
    image: Image.Image  # at the model's size
    jpeg: bytes
    content_hash: bytes | None  # of its file


class EmbeddedPhotos(NamedTuple):
    photos: list[Photo]
    vectors: FloatArray  # not calibrated
    model_name: str  # of the gallery's model file that embedded them


@dataclass(frozen=True)
class PhotoReader:
    model_cache: ModelCache
    box: Sequence[float] | None  # left, top, width, height
    channels: Channels
    detector: StrPath | None
    choose: ChoosePerson | None

    def embed_photos(self, database: Database, images: Sequence[ImageLike]) -> EmbeddedPhotos:
        if self.box is not None and len(images) != 1:
            raise InputError("a box belongs to one image; give that image alone")
        if not images:
            return EmbeddedPhotos([], np.empty((0, 0), np.float32), "")
        with database.read() as transaction:
            model = models.get_active_model(transaction)
        encoder = self.model_cache.get_stored_encoder(model)
        photos = [self._read_photo(image, index, encoder.size) for index, image in enumerate(images)]
        return EmbeddedPhotos(photos, encoder.embed([photo.image for photo in photos]), model.file_name)

    def _read_photo(self, source: ImageLike, index: int, size: Size) -> Photo:
        path, box = Path(source) if isinstance(source, str | os.PathLike) else None, self.box
        name, image = str(path or f"image {index + 1}"), read_image(source, self.channels)
        if box is None and may_be_scene(image):
            box = self._find_person(name, image)
        if box is not None:
            pixels, is_valid = clip_boxes(xywh_to_xyxy(validate_boxes(box)), *image.size)
            if len(is_valid) != 1 or not is_valid[0]:
                raise InputError(f"{name}: the box is empty or outside its {image.width}×{image.height} pixels")
            image = image.crop(tuple(pixels[0].tolist()))
        subject = f"{name}: {'the box is ' if box is not None else ''}{image.width}×{image.height}"
        if image.width > MAX_CROP_ASPECT * image.height:
            raise InputError(f"{subject} is too wide to be one person. Crop it, or give --box LEFT,TOP,WIDTH,HEIGHT")
        if image.width < MIN_CROP_SIZE[0] or image.height < MIN_CROP_SIZE[1]:
            raise InputError(f"{subject} is too small to show a person")
        model_input = resize_image(image, size)
        if np.ptp(np.asarray(model_input), axis=(0, 1)).max() < 4:
            raise InputError(f"{name}: is one plain colour, and shows no person")
        return Photo(name, model_input, encode_crop(image), compute_content_hash(path) if path else None)

    def _find_person(self, name: str, image: Image.Image) -> list[float] | None:
        """Return None if the whole photo is to be used."""
        boxes = xyxy_to_xywh(detect_people(image, self.model_cache.get_detector(self.detector))).tolist()
        if not boxes and is_scene(image):
            raise InputError(f"{name}: nobody was found in this scene. Crop it, or give --box LEFT,TOP,WIDTH,HEIGHT")
        if len(boxes) < 2:
            return boxes[0] if boxes else None
        if (chosen_index := self.choose(name, boxes) if self.choose else None) is None:
            options = "".join(f"\n  --box {','.join(f'{side:g}' for side in box)}" for box in boxes)
            raise InputError(f"{name}: shows {len(boxes)} people. Which one? From left to right:{options}")
        return boxes[chosen_index]
