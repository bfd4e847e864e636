"""Synthetic person crops and camera sites, for the demo and the tests. They show no real person."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Colour = tuple[int, int, int]
CANVAS_SIZE = _WIDTH, _HEIGHT = 96, 192  # before downscaling to a site's crop height
_SKIN_COLOURS: list[Colour] = [(244, 208, 180), (222, 172, 132), (176, 122, 84), (110, 72, 50)]
_HAIR_COLOURS: list[Colour] = [(25, 20, 18), (80, 50, 28), (190, 150, 80), (150, 150, 150), (130, 55, 25)]


@dataclass(frozen=True)
class Site:
    name: str
    light_gain: tuple[float, float, float]  # gain of red, green and blue
    wall_colour: Colour
    floor_colour: Colour
    crop_height: int  # in pixels
    noise_deviation: float


SITES = (
    Site("street", (1.1, 1.05, 0.95), (160, 130, 110), (120, 120, 125), 128, 3),
    Site("mall", (1.05, 0.9, 0.7), (215, 205, 190), (190, 170, 140), 160, 2),
    Site("car-park", (0.55, 0.65, 0.75), (95, 100, 110), (70, 70, 75), 72, 6),
    Site("station", (0.72, 0.85, 0.7), (90, 130, 150), (150, 140, 110), 88, 5),
)


@dataclass(frozen=True)
class SyntheticPerson:
    skin: Colour
    hair: Colour
    top: Colour
    trim: Colour
    legs: Colour
    shoes: Colour
    bag: Colour | None
    pattern: int  # plain, stripes, a band, or an open jacket
    has_long_hair: bool
    has_short_sleeves: bool
    has_shorts: bool
    width_scale: float


def write_site(
    site: Site, output_directory: Path, person_count: int, camera_count: int, images_per_camera: int, seed: int = 0
) -> None:
    """Write `output_directory/person/camera/image`. Each combination of `site` and `seed` has different people."""
    rng = np.random.default_rng([seed, *site.name.encode()])
    gains = [
        np.array(site.light_gain) * rng.uniform(0.8, 1.2) * rng.uniform(0.92, 1.08, 3) for _ in range(camera_count)
    ]
    for person_index in range(person_count):
        person = generate_person(rng)
        for camera_index, gain in enumerate(gains):
            camera_directory = output_directory / f"{site.name}-{person_index:03d}" / f"cam{camera_index + 1}"
            camera_directory.mkdir(parents=True, exist_ok=True)
            for image_index in range(images_per_camera):
                image = _draw_background(site, camera_index, rng)
                draw_person(ImageDraw.Draw(image), person, rng)
                _apply_camera_effects(image, site, gain, rng).save(
                    camera_directory / f"{image_index + 1}.jpg", quality=88
                )


def _sample_cloth_colour(rng: np.random.Generator, max_saturation: float = 0.9) -> Colour:
    rgb = colorsys.hsv_to_rgb(rng.random(), max_saturation * rng.random(), rng.uniform(0.15, 0.95))
    return round(255 * rgb[0]), round(255 * rgb[1]), round(255 * rgb[2])


def generate_person(rng: np.random.Generator) -> SyntheticPerson:
    return SyntheticPerson(
        skin=_SKIN_COLOURS[rng.integers(len(_SKIN_COLOURS))],
        hair=_HAIR_COLOURS[rng.integers(len(_HAIR_COLOURS))],
        top=_sample_cloth_colour(rng),
        trim=_sample_cloth_colour(rng),
        legs=_sample_cloth_colour(rng, 0.6),
        shoes=_sample_cloth_colour(rng, 0.3),
        bag=_sample_cloth_colour(rng) if rng.random() < 0.4 else None,
        pattern=int(rng.integers(4)),
        has_long_hair=rng.random() < 0.4,
        has_short_sleeves=rng.random() < 0.4,
        has_shorts=rng.random() < 0.25,
        width_scale=rng.uniform(0.85, 1.2),
    )


def _draw_background(site: Site, camera_index: int, rng: np.random.Generator) -> Image.Image:
    def jitter_colour(colour: Colour, deviation: float) -> tuple[int, ...]:
        return tuple(
            int(channel)
            for channel in np.clip(colour + rng.normal(0, deviation, 3) + 18 * (camera_index % 3 - 1), 0, 255)
        )

    image = Image.new("RGB", (_WIDTH, _HEIGHT), jitter_colour(site.wall_colour, 6))
    draw, horizon = ImageDraw.Draw(image), 60 + 35 * (camera_index % 3) + rng.uniform(-12, 12)
    for _ in range(4):  # doors, signs and windows
        x, y = rng.uniform(-20, _WIDTH), rng.uniform(-10, horizon)
        draw.rectangle((x, y, x + rng.uniform(10, 45), y + rng.uniform(10, 70)), jitter_colour(site.wall_colour, 28))
    draw.rectangle((0, horizon, _WIDTH, _HEIGHT), jitter_colour(site.floor_colour, 6))
    for y in np.arange(horizon, _HEIGHT, 14 + 6 * camera_index):
        draw.line((0, y, _WIDTH, y + 8 * (camera_index % 3 - 1)), jitter_colour(site.floor_colour, 14))
    return image


def draw_person(
    draw: ImageDraw.ImageDraw, person: SyntheticPerson, rng: np.random.Generator, stride: float | None = None
) -> None:
    """Draw `person` in a random pose, from the front or rear. Coordinates are percentages of the body height."""
    scale = _HEIGHT * rng.uniform(0.84, 0.96) / 100
    centre_x, top = _WIDTH / 2 + rng.uniform(-7, 7), rng.uniform(0, _HEIGHT - 100 * scale)
    half_width = 10.5 * person.width_scale * rng.uniform(0.75, 1)
    stride = rng.uniform(0, 7) if stride is None else stride
    is_rear_view, bag_side = rng.random() < 0.5, rng.choice([-1, 1])

    def to_canvas(*coordinates: float) -> list[tuple[float, float]]:
        return [
            (centre_x + x * scale, top + y * scale) for x, y in zip(coordinates[::2], coordinates[1::2], strict=True)
        ]

    for side in (-1, 1):
        hip, knee, foot = side * half_width / 2, side * (half_width / 2 + stride / 2), side * (half_width / 2 + stride)
        draw.line(to_canvas(knee, 72, foot, 95), person.skin if person.has_shorts else person.legs, round(6.5 * scale))
        draw.line(to_canvas(hip, 48, knee, 74), person.legs, round(9 * scale))
        draw.ellipse(to_canvas(foot - 5, 93, foot + 5, 99), person.shoes)
        elbow, hand = side * (half_width + 3), side * (half_width + 3 + rng.uniform(-2, 4))
        draw.line(
            to_canvas(elbow, 32, hand, 50), person.skin if person.has_short_sleeves else person.top, round(4.5 * scale)
        )
        draw.line(to_canvas(side * half_width, 18, elbow, 34), person.top, round(5.5 * scale))
        draw.ellipse(to_canvas(hand - 2.3, 48, hand + 2.3, 54), person.skin)
    draw.rounded_rectangle(to_canvas(-half_width, 16, half_width, 52), 3 * scale, person.top)
    stripes = [(-half_width, y, half_width, y + 2.5) for y in range(21, 50, 6)]
    trim_boxes_by_pattern: list[Sequence[tuple[float, ...]]] = [
        [],
        stripes,
        [(-half_width, 27, half_width, 36)],
        [(-3, 17, 3, 52)],
    ]
    for trim_box in [] if is_rear_view and person.pattern == 3 else trim_boxes_by_pattern[person.pattern]:
        draw.rectangle(to_canvas(*trim_box), person.trim)
    if person.bag:
        draw.line(
            to_canvas(-bag_side * half_width * 0.7, 17, bag_side * half_width, 45), person.bag, round(1.5 * scale)
        )
        draw.rounded_rectangle(
            to_canvas(bag_side * half_width - 5, 43, bag_side * half_width + 5, 56), 2 * scale, person.bag
        )
    draw.rounded_rectangle(to_canvas(-6.5, 0, 6.5, 24 if person.has_long_hair else 12), 6 * scale, person.hair)
    draw.rectangle(to_canvas(-2, 12, 2, 17), person.hair if is_rear_view and person.has_long_hair else person.skin)
    if not is_rear_view:
        draw.ellipse(to_canvas(-4.8, 3.5, 4.8, 15), person.skin)


def _apply_camera_effects(image: Image.Image, site: Site, gain: np.ndarray, rng: np.random.Generator) -> Image.Image:
    height = round(site.crop_height * rng.uniform(0.8, 1.1))
    resized = image.filter(ImageFilter.GaussianBlur(0.8)).resize((height // 2, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized) * gain * rng.uniform(0.92, 1.08)
    return Image.fromarray((pixels + rng.normal(0, site.noise_deviation, pixels.shape)).clip(0, 255).astype(np.uint8))
