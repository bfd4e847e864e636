"""Images stored inside another file. Their virtual paths treat that container file as a directory.

cuhk-03.mat/labeled_1_001_1_01    one cell of CUHK03's tables: variant, camera pair, person, view, slot
s1234.jpg/box_10_20_64_128        a box in an image: x, y, width, height
17.zip/crop-0.jpg                 a crop in the blob of a gallery's sighting
"""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile, ZipFile

from PIL import Image

from reidmix.media.boxes import clip_boxes, validate_boxes

Box = tuple[int, int, int, int]  # left, top, right, bottom


def make_box_path(image_path: Path, x: int, y: int, width: int, height: int) -> Path:
    return image_path / f"box_{x}_{y}_{width}_{height}"


def parse_box_path(path: Path) -> Box | None:
    match = re.fullmatch(r"box_(-?\d+)_(-?\d+)_(\d+)_(\d+)", path.name)
    if not match:
        return None
    x, y, width, height = map(int, match.groups())
    return x, y, x + width, y + height


def clip_box_to_image(box: Box, image_size: tuple[int, int]) -> Box:
    """Clip `box` to `image_size` (width, height). Raise ValueError if the result is empty."""
    (pixel_box,), (is_valid,) = clip_boxes(validate_boxes(box), *image_size)
    if not is_valid:
        raise ValueError("the box is empty or outside the image")
    return cast(Box, tuple(pixel_box.tolist()))


def format_crop_name(index: int) -> str:
    return f"crop-{index}.jpg"


def read_crop(path: Path) -> bytes | None:
    """Return a crop inside a gallery's blob. None if `path` does not name one."""
    if not re.fullmatch(r"\d+\.zip/crop-\d+\.jpg", f"{path.parent.name}/{path.name}") or path.parent.is_dir():
        return None
    try:
        with ZipFile(path.parent) as archive:
            return archive.read(path.name)
    except (FileNotFoundError, KeyError) as error:
        raise ValueError("it has been deleted from the gallery") from error
    except BadZipFile as error:
        raise ValueError(error) from error


def make_cell_path(file: Path, variant: str, name: str) -> Path:
    return file / f"{variant}_{name.removesuffix('.png')}"


def read_cell(path: Path) -> Image.Image | None:
    match = re.fullmatch(r"(labeled|detected)_(\d)_(\d{3})_\d_(\d\d)", path.name)
    if not match:
        return None
    file = _open_hdf5(path.parent, path.parent.stat().st_mtime_ns, os.getpid())
    camera_pair, person, slot = (int(number) - 1 for number in match.groups()[1:])
    try:  # MATLAB stores every array with its axes reversed
        pixels = file[file[file[match[1]][0, camera_pair]][slot, person]][()].T
    except (KeyError, IndexError) as error:
        raise ValueError("the file has no such cell") from error
    if pixels.ndim < 3:
        raise ValueError("the cell is empty")
    return Image.fromarray(pixels.copy())


@lru_cache(maxsize=2)
def _open_hdf5(path: Path, _mtime_ns: int, _process_id: int) -> Any:
    """Return a cached handle per process, because HDF5 handles are not fork-safe."""
    import h5py

    return h5py.File(path, "r", locking=False)
