"""Converts files, bytes, PIL images, arrays and tensors to 8-bit RGB, with the EXIF orientation applied."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from reidmix.errors import InputError
from reidmix.files import StrPath, compute_sha256
from reidmix.media import embedded
from reidmix.media.boxes import to_numpy

if TYPE_CHECKING:
    import torch

ImageLike = Union[StrPath, Image.Image, NDArray[Any], "torch.Tensor", bytes]
Channels = Literal["rgb", "bgr"]
MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 512 * 2**20
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_HEIC_BRANDS = [b"ftyp" + brand for brand in (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")]
_TRANSPOSE_METHODS = (
    "FLIP_LEFT_RIGHT",
    "ROTATE_180",
    "FLIP_TOP_BOTTOM",
    "TRANSPOSE",
    "ROTATE_270",
    "TRANSVERSE",
    "ROTATE_90",
)
_TRANSPOSE_BY_ORIENTATION = dict(enumerate(_TRANSPOSE_METHODS, 2))  # keyed by EXIF orientation
_PIL_LOCK = threading.Lock()  # PIL loads lazily, and two threads may receive the same image


def read_image(source: ImageLike, channels: Channels = "rgb") -> Image.Image:
    """Read `source` as an RGB image. `channels` is the channel order of arrays and tensors, and otherwise ignored."""
    if is_array(source):
        return _array_to_image(to_uint8_pixels(source), channels)
    if isinstance(source, bytes | bytearray | memoryview):
        with _wrap_decode_errors("encoded image"):
            return _to_rgb(_open_image(bytes(source)))
    if isinstance(source, Image.Image):
        with _PIL_LOCK, _wrap_decode_errors(getattr(source, "filename", "") or "PIL image"):
            return _to_rgb(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"expected a path, encoded bytes, a PIL image, an array or a tensor, not {type(source).__name__}"
        )
    with _wrap_decode_errors(source):
        path = Path(source)
        if box := embedded.parse_box_path(path):
            image = _open_image(_read_image_bytes(path.parent))
            return _to_rgb(image.crop(embedded.clip_box_to_image(box, image.size)))
        return _to_rgb(embedded.read_cell(path) or _open_image(_read_image_bytes(path)))


def compute_image_fingerprint(path: Path) -> int:
    """Verify that `path` decodes, and return a 64-bit hash of its bytes."""
    with _wrap_decode_errors(path):
        if cell := embedded.read_cell(path):
            return hash_to_int64(cell.tobytes())
        box = embedded.parse_box_path(path)
        content = _read_image_bytes(path.parent if box else path)
        image = _open_image(content)
        if box:
            embedded.clip_box_to_image(box, image.size)
        image.draft("L", (1, 1))  # a JPEG is still parsed completely, but decoded at reduced size
        image.load()
    return hash_to_int64(content + path.name.encode() if box else content)


def compute_content_hash(path: Path) -> bytes:
    """Return the SHA-256 of the file `path`, or of the pixels if it is the virtual path of an embedded image."""
    with _wrap_decode_errors(path):
        if path.is_file():
            return bytes.fromhex(compute_sha256(path))
    return hashlib.sha256(read_image(path).tobytes()).digest()


def hash_to_int64(content: bytes) -> int:
    return truncate_hash(hashlib.sha256(content).digest())


def truncate_hash(sha256: bytes) -> int:
    return int.from_bytes(sha256[:8], signed=True)


@contextmanager
def _wrap_decode_errors(source: object) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{source}: not an image in a known format") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{source}: unreadable image: {getattr(error, 'strerror', None) or error}") from error


def _read_image_bytes(path: Path) -> bytes:
    if crop := embedded.read_crop(path):
        return crop
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")
    return path.read_bytes()


def _open_image(content: bytes) -> Image.Image:
    if content[4:12] in _HEIC_BRANDS:
        import pillow_heif  # not registered with Pillow, which would change the host program's formats

        heic = pillow_heif.open_heif(content)
        _check_size(*heic.size)
        return heic.to_pillow()
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_size(*image.size)
    if image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile):
        return _decode_16_bit_colour(image, content)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def _decode_16_bit_colour(image: Image.Image, content: bytes) -> Image.Image:
    """Decode with PyAV if needed: Pillow keeps only the high byte, which makes 10-bit and 12-bit data nearly black."""
    if np.asarray(image)[..., :3].max() >= 16:
        return image
    import av

    decoder: Any = av.CodecContext.create(str(image.format).lower(), "r")
    (frame,) = decoder.decode(av.Packet(content))
    return Image.fromarray(to_uint8_pixels(frame.to_ndarray(format="rgb48le")))


def is_array(source: object) -> bool:
    """Return True if `source` is a NumPy array or a torch tensor."""
    return isinstance(source, np.ndarray) or hasattr(source, "detach")


def to_uint8_pixels(array: Any) -> NDArray[np.uint8]:
    """Convert `array` to uint8 of shape (height, width) or (height, width, 3 or 4). A tensor may be channels-first."""
    if not isinstance(array, np.ndarray):
        array = to_numpy(array)
        if array.ndim == 3 and len(array) in (1, 3, 4):
            array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise InputError(f"an image array must have the shape (height, width, 3), not {array.shape}")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "uif":
        raise InputError(f"an image array must have a numeric dtype, not {array.dtype}")
    min_value, max_value = array.min(), array.max()
    if array.dtype.kind == "f" and min_value >= -0.01 and max_value < 255.5 and not 1.1 < max_value < 8:
        return (array * (255 if max_value <= 1.1 else 1)).round().clip(0, 255).astype(np.uint8)
    if array.dtype.kind != "f" and min_value >= 0 and max_value < 2**16:
        # Sensors leave the high bits zero.
        bit_depth = next(bit_depth for bit_depth in (8, 10, 12, 16) if int(max_value) < 2**bit_depth)
        return (array >> (bit_depth - 8)).astype(np.uint8)
    raise InputError(f"an image array must lie in 0..255, or in 0..1 as floats, not in {min_value:g}..{max_value:g}")


def _array_to_image(array: NDArray[np.uint8], channels: Channels) -> Image.Image:
    array = np.ascontiguousarray(array)
    mode = "L" if array.ndim == 2 else "RGBA"[: array.shape[2]]
    raw_mode = mode.replace("RGB", "BGR") if channels == "bgr" else mode
    return _remove_alpha(Image.frombytes(mode, array.shape[1::-1], array.data, "raw", raw_mode))


def _to_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ValueError("the image has no pixels")
    image = _apply_exif_orientation(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip them to white or black
        image = Image.fromarray(to_uint8_pixels(np.asarray(image)))
    return _remove_alpha(image)


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return an oriented copy without tags. Pillow's exif_transpose rewrites tags, and fails on a mistyped one."""
    image.load()  # Pillow applies a TIFF's orientation on load
    method = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    oriented = image.transpose(Image.Transpose[method]) if method else image.copy()
    oriented.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return oriented


def _remove_alpha(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # the RGB values of transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def shrink_image(image: Image.Image, max_size: tuple[int, int]) -> Image.Image:
    """Return a copy of `image` with each dimension limited to `max_size` (width, height)."""
    return image.resize((min(image.width, max_size[0]), min(image.height, max_size[1])))


def check_channels(channels: str) -> None:
    if channels not in ("rgb", "bgr"):
        raise InputError(f"channels must be 'rgb' or 'bgr', not {channels!r}")
