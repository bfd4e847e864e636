from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from reidmix import InputError
from reidmix.media import images
from reidmix.media.images import compute_image_fingerprint, read_image
from reidmix.media.listing import expand_image_paths
from support.layouts import generate_noise


def test_read_image_returns_same_pixels_for_paths_images_and_arrays(tmp_path):
    rgb = generate_noise("person")
    Image.fromarray(rgb).save(tmp_path / "a.png")
    sources = [(tmp_path / "a.png", "bgr"), (Image.fromarray(rgb), "bgr"), (rgb, "rgb"), (rgb[..., ::-1], "bgr")]
    for source, channels in sources:
        assert np.array_equal(read_image(source, channels), rgb)


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tiff")])
def test_read_image_converts_other_modes_to_rgb(tmp_path, mode, suffix):
    Image.new("RGB", (4, 8), (102, 102, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == (102, 102, 102)


def test_16_bit_greyscale_is_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((8, 4), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (100, 100, 100)


def test_transparent_pixels_become_grey():
    assert read_image(Image.new("RGBA", (4, 8), (255, 0, 0, 0))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(generate_noise("person")).save(path := tmp_path / f"a{suffix}", exif=exif)
    with path.open("rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(read_image(path)), expected)


def test_exif_orientation_is_applied_despite_mistyped_tag(tmp_path):
    orientation_tag, mistyped_resolution_tag = b"\x01\x12\0\x03\0\0\0\x01\0\x06\0\0", b"\x01\x1a\0\x02\0\0\0\x02a\0\0\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation_tag + mistyped_resolution_tag + bytes(4)
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").size == (20, 40)


@pytest.mark.parametrize("reader", [read_image, compute_image_fingerprint])
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_error_names_truncated_empty_or_missing_file(tmp_path, reader, suffix):
    path = tmp_path / f"truncated.{suffix}"
    Image.fromarray(generate_noise("person", (128, 64))).save(path)
    for content in (path.read_bytes()[:-900], b"", None):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(InputError, match=f"truncated.{suffix}: "):
            reader(path)


def test_read_image_rejects_image_above_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "array", [np.zeros((3, 16, 8), np.uint8), np.full((16, 8, 3), -1.5), np.zeros((0, 8, 3), np.uint8)]
)
def test_read_image_rejects_invalid_array(array):
    with pytest.raises(InputError, match="an image array must"):
        read_image(array)


def test_read_image_accepts_all_dtypes_tensors_and_bytes(tmp_path):
    rgb = generate_noise("person")
    Image.fromarray(rgb).save(tmp_path / "a.png")
    rgb_uint16 = rgb.astype(np.uint16)
    arrays = [
        rgb / 255,
        rgb.astype("f4"),
        rgb.astype(int),
        rgb_uint16,
        rgb_uint16 << 2,
        rgb_uint16 << 4,
        rgb_uint16 * 257,
    ]
    tensors = [torch.from_numpy(rgb), torch.from_numpy(rgb).permute(2, 0, 1) / 255]
    for source in [*arrays, *tensors, (tmp_path / "a.png").read_bytes()]:
        assert np.array_equal(read_image(source), rgb)


def test_10_bit_tiff_is_scaled_to_8_bits(tmp_path):
    rgb = generate_noise("person")
    Image.fromarray(rgb[..., 0].astype(np.uint16) << 2).save(tmp_path / "grey.tiff")
    assert np.array_equal(read_image(tmp_path / "grey.tiff").split()[0], rgb[..., 0])

    encoder = av.CodecContext.create("tiff", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = *rgb.shape[:2], "rgb48le", Fraction(1)
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(rgb.astype(np.uint16) << 2, "rgb48le"))
    assert np.array_equal(read_image(bytes(packet)), rgb)


def test_read_image_decodes_heic():
    """The sample image is red in its top half and blue in its bottom half."""
    (path,) = expand_image_paths([Path(__file__).parents[1] / "samples"])
    pixels = np.asarray(read_image(path))
    assert pixels.shape == (64, 32, 3)
    assert pixels[8, 16].argmax() == 0
    assert pixels[-8, 16].argmax() == 2
