"""Batched augmentation, compared with torchvision applied to each image."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as reference

from reidmix.training.augment import NUM_UNIFORMS, Augment, apply_mixup, apply_vertical_cutmix

NO_AUGMENTATION = Augment(flip=0, shift=0, jitter=0)


def create_random_inputs(seed, count=4):
    rng = torch.Generator().manual_seed(seed)
    return torch.rand(count, 3, 40, 20, generator=rng), torch.rand(count, NUM_UNIFORMS, generator=rng)


@given(seed=st.integers(0, 999))
def test_crop_flip_and_colour_jitter_match_torchvision(seed):
    pixels, uniforms = create_random_inputs(seed)
    augment = Augment(shift=0.1, jitter=0.7, brightness=0.4, contrast=0.4, saturation=0.4, hue=0)
    for image, augmented, image_uniforms in zip(
        pixels, augment.apply(pixels, uniforms), uniforms.tolist(), strict=True
    ):
        image = reference.horizontal_flip(image) if image_uniforms[0] < 0.5 else image
        image = reference.crop(
            reference.pad(image, [4]), int(image_uniforms[3] * 9), int(image_uniforms[1] * 9), 40, 20
        )
        adjustments = (
            (reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation)
            if image_uniforms[5] < 0.7
            else ()
        )
        for adjust, amount in zip(adjustments, image_uniforms[6:], strict=False):
            image = adjust(image, 0.6 + 0.8 * amount)
        torch.testing.assert_close(augmented, image, atol=1e-4, rtol=0)


def test_hue_rotation_by_a_third_matches_torchvision():
    pixels, uniforms = create_random_inputs(0)
    uniforms[:, 9] = 1
    hue_rotation = NO_AUGMENTATION.copy_with_changes(
        {"jitter": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 1 / 3}
    )
    torch.testing.assert_close(
        hue_rotation.apply(pixels, uniforms), reference.adjust_hue(pixels, 1 / 3), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("setting", sorted(Augment.model_fields.keys() - {"auto", "jitter", "occlusion", "repaint"}))
def test_each_setting_changes_images_independently_of_the_batch(setting):
    pixels, uniforms = create_random_inputs(1, 16)
    identity_augmentation = Augment(**dict.fromkeys(Augment.model_fields, 0) | {"jitter": 1})
    torch.testing.assert_close(identity_augmentation.apply(pixels, uniforms), pixels, atol=1e-5, rtol=0)
    augmented = identity_augmentation.copy_with_changes({setting: 0.5}).apply(pixels, uniforms)
    assert (augmented - pixels).abs().max() > 0.05
    assert 0 <= augmented.min() <= augmented.max() <= 1
    torch.testing.assert_close(
        identity_augmentation.copy_with_changes({setting: 0.5}).apply(pixels[1::2], uniforms[1::2]), augmented[1::2]
    )


def test_mixup_blends_last_images_with_weights_up_to_half():
    pixels = torch.arange(6.0).view(6, 1, 1, 1)
    assert apply_mixup(pixels, 0.5).flatten().tolist() == [0, 1, 2, 3, 3.5, 4]


def test_vertical_cutmix_takes_lower_rows_from_next_image():
    pixels = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, 20, 2)
    assert apply_vertical_cutmix(pixels, 0.5)[:, 0, [0, 10, 19], 0].tolist() == [
        [0, 1, 1],
        [1, 1, 2],
        [2, 2, 2],
        [3, 3, 3],
    ]


@pytest.mark.parametrize("name", ["noise", "shading", "shear", "grey", "occlusion", "truncation"])
def test_degradation_is_deterministic_and_keeps_pixel_range(name):
    generator = torch.Generator().manual_seed(0)
    pixels, uniforms = torch.rand(16, 3, 32, 16, generator=generator), torch.rand(16, NUM_UNIFORMS, generator=generator)
    first, second = (NO_AUGMENTATION.copy_with_changes({name: 0.5}).apply(pixels.clone(), uniforms) for _ in range(2))
    is_changed = (first - pixels).abs().flatten(1).amax(1) > 1e-3
    assert torch.equal(first, second)
    assert 0 <= first.min() <= first.max() <= 1
    assert is_changed.sum() >= 14 if name in ("shading", "shear") else 3 <= is_changed.sum() <= 13
    if name == "occlusion":  # the head stays visible
        torch.testing.assert_close(first[:, :, :16, 8], pixels[:, :, :16, 8], atol=1e-5, rtol=0)
