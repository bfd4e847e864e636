"""The blob store: one uncompressed ZIP file for each sighting, at `blobs/CAMERA_ID/DAY/SIGHTING_ID.zip`.

A file holds `crops.json`, `crop-0.jpg` and so on, `boxes-0.bin` for each segment, and `frame.jpg` of a live sighting.
"""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
from PIL import Image

from reidmix.files import attach_path_to_errors
from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.embedded import format_crop_name
from reidmix.media.images import shrink_image
from reidmix.storage.layout import BLOBS_NAME
from reidmix.storage.private_files import Permissions, write_all

MAX_CROP_SIZE = (128, 256)  # width and height
_BLOCK_BYTES = 4096


class Crop(NamedTuple):
    jpeg: bytes  # good enough to be embedded again by another model
    frame: int | None = None
    second: float = 0  # from the start of the sighting's first source
    box: list[float] | None = None  # left, top, width, height


class Blob(NamedTuple):
    crops: Sequence[Crop]  # in order of time
    segment_boxes: Sequence[BoxRows] = ()  # empty for an image
    frame_jpeg: bytes | None = None


def format_blob_directory(camera_id: int | None, timestamp: float) -> str:
    return f"{camera_id or 0}/{datetime.fromtimestamp(max(0, timestamp), UTC):%Y-%m-%d}"


def get_blob_path(gallery_directory: Path, blob_directory: str, sighting_id: int) -> Path:
    return gallery_directory / f"{BLOBS_NAME}/{blob_directory}/{sighting_id}.zip"


def get_replacement_path(blob_path: Path) -> Path:
    """Return the path at which a new revision waits for its transaction to commit."""
    return blob_path.with_suffix(".new")


def encode_crop(image: Image.Image) -> bytes:
    small = shrink_image(image, MAX_CROP_SIZE)
    small.info.clear()  # a photo's comments are not stored
    small.save(content := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return content.getvalue()


def encode_blob(blob: Blob) -> bytes:
    members = {"crops.json": json.dumps([crop[1:] for crop in blob.crops]).encode()}
    members |= {format_crop_name(index): crop.jpeg for index, crop in enumerate(blob.crops)}
    members |= {f"boxes-{position}.bin": rows.tobytes() for position, rows in enumerate(blob.segment_boxes)}
    if blob.frame_jpeg:
        members["frame.jpg"] = blob.frame_jpeg
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(ZipInfo(name), member)
    return content.getvalue()


def write_blob(path: Path, content: bytes, permissions: Permissions) -> None:
    """Write `content` without flushing it to disk."""
    with attach_path_to_errors(path), permissions.open_for_update(path) as file:
        write_all(file, content)
        file.truncate()


def round_to_blocks(byte_count: int) -> int:
    return -(-byte_count // _BLOCK_BYTES) * _BLOCK_BYTES


def read_blob(path: Path) -> Blob:
    with ZipFile(io.BytesIO(path.read_bytes())) as archive:
        names = archive.namelist()
        fields = json.loads(archive.read("crops.json"))
        return Blob(
            [Crop(archive.read(format_crop_name(index)), *values) for index, values in enumerate(fields)],
            [np.frombuffer(archive.read(name), BOX_ROW_DTYPE) for name in names if name.startswith("boxes-")],
            archive.read("frame.jpg") if "frame.jpg" in names else None,
        )


def read_first_boxes(path: Path) -> BoxRows | None:
    """Return the boxes of the first segment without reading the crops. None for an image, or an unreadable file."""
    with suppress(FileNotFoundError, BadZipFile, KeyError), ZipFile(path) as archive:
        return np.frombuffer(archive.read("boxes-0.bin"), BOX_ROW_DTYPE)
    return None


def select_thumbnail(crops: Sequence[Crop]) -> Crop:
    """Return the crop that represents its sighting: the middle one."""
    return crops[len(crops) // 2]
