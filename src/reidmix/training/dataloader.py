"""Training data loading. A batch depends only on its `BatchSpec`, not on resuming or on the worker count."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from reidmix.distributed import World
from reidmix.media.images import read_image
from reidmix.media.tensors import Size, load_batch, to_unit_range
from reidmix.runtime.cpu_workers import prefetch_map
from reidmix.runtime.device import Hardware
from reidmix.training.augment import UNIFORM_BLOCK_SIZES, Augment
from reidmix.training.samplers import Indices, TrainSet

CAN_FORK = sys.platform == "linux"
_CACHE_BATCH_SIZE = 128


class BatchSpec(NamedTuple):
    """The images and input size of one step."""

    step: int
    image_indices: Indices  # into the training set
    size: Size


class Batch(NamedTuple):
    image_indices: Tensor  # of the global batch, into the training set, on the CPU
    labels: Tensor  # on the device; identity labels, unless the stage replaces them
    pixels: Tensor  # this process's shard, on the device, in 0..1


class _BatchDataset(Dataset[tuple[int, Tensor, Tensor]]):
    def __init__(self, train_set: TrainSet, auto_augment_probability: float, seed: int, world: World) -> None:
        self.samples = train_set.samples
        self.auto_augment_probability = auto_augment_probability
        self.seed = seed
        self.world = world

    def __getitem__(self, spec: Any) -> tuple[int, Tensor, Tensor]:
        shard = self.world.shard(len(spec.image_indices))
        images = [self.samples[i].path for i in spec.image_indices[shard]]
        pixels = self._apply_auto_augment(images, spec, shard) if self.auto_augment_probability else images
        return spec.step, torch.from_numpy(spec.image_indices), load_batch(pixels, spec.size)

    def _apply_auto_augment(self, paths: list[Path], spec: BatchSpec, shard: slice) -> Iterator[Image.Image]:
        transform = v2.RandomApply(
            [v2.AutoAugment(interpolation=v2.InterpolationMode.BILINEAR)], self.auto_augment_probability
        )
        seeds = np.random.SeedSequence([self.seed, spec.step]).generate_state(len(spec.image_indices))[shard]
        for path, seed in zip(paths, seeds, strict=True):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(seed))
                image = transform(read_image(path))
            yield image


class Loader:
    """Loads and augments batches. Decoding limits GPU training, so decoded images are cached on the GPU if they fit."""

    def __init__(self, train_set: TrainSet, seed: int, hardware: Hardware) -> None:
        self.train_set, self.seed, self.hardware = train_set, seed, hardware
        self.gpu_cache: dict[Size, Tensor | None] = {}  # latest size -> all training images, or None if too large

    def iter_batches(self, specs: Iterable[BatchSpec], augment: Augment | None) -> Iterator[Batch]:
        to_device, world = self.hardware.to_device, self.hardware.world
        if augment and not augment.auto:
            raw_batches = self._read_from_cache(specs)
        else:  # each image is read only once, or AutoAugment runs during decoding
            raw_batches = self._read_from_disk(specs, augment.auto if augment else 0, world)
        for step, image_indices, uint8_pixels in raw_batches:
            pixels = to_unit_range(uint8_pixels, self.hardware.device)
            if augment:
                rng = np.random.default_rng([self.seed, step])
                uniforms = np.concatenate(
                    [rng.random((len(image_indices), count), np.float32) for count in UNIFORM_BLOCK_SIZES], 1
                )
                pixels = augment.apply(pixels, to_device(uniforms)[world.shard(len(image_indices))])
            yield Batch(image_indices, to_device(self.train_set.image_labels[image_indices.numpy()]), pixels)

    def _read_from_cache(self, specs: Iterable[BatchSpec]) -> Iterator[tuple[int, Tensor, Tensor]]:
        world = self.hardware.world
        for size, same_size_specs in groupby(specs, lambda spec: spec.size):
            if size not in self.gpu_cache:
                self.gpu_cache.clear()
                self.gpu_cache[size] = self._load_into_cache(size)
            if (cache := self.gpu_cache[size]) is None:
                yield from self._read_from_disk(same_size_specs, 0, world)
                continue
            for step, image_indices, _ in same_size_specs:
                yield (
                    step,
                    torch.from_numpy(image_indices),
                    cache[self.hardware.to_device(image_indices)[world.shard(len(image_indices))]],
                )

    def _load_into_cache(self, size: Size) -> Tensor | None:
        image_count = len(self.train_set)
        if not self.hardware.can_cache(image_count * 3 * size[0] * size[1]):
            return None
        cache = torch.empty(image_count, *size, 3, dtype=torch.uint8, device=self.hardware.device).permute(0, 3, 1, 2)
        starts = range(0, image_count, _CACHE_BATCH_SIZE)
        specs = (
            BatchSpec(start, np.arange(start, min(image_count, start + _CACHE_BATCH_SIZE)), size) for start in starts
        )
        for start, image_indices, pixels in self._read_from_disk(specs, 0, World()):
            cache[start : start + len(image_indices)].copy_(pixels, non_blocking=True)
        return cache

    def _read_from_disk(
        self, specs: Iterable[BatchSpec], auto_augment_probability: float, world: World
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        dataset = _BatchDataset(self.train_set, auto_augment_probability, self.seed, world)
        worker_count = self.hardware.num_workers
        # Workers are forked or are threads. A spawned worker would run a script without a main guard again.
        if worker_count and CAN_FORK:
            yield from DataLoader(
                dataset,
                batch_size=None,
                sampler=specs,
                num_workers=worker_count,
                multiprocessing_context="fork",
                pin_memory=self.hardware.device.type == "cuda",
                generator=torch.Generator(),  # otherwise starting the loader advances the global generator
            )
        elif worker_count and not auto_augment_probability:  # AutoAugment uses the global generator; threads share it
            with ThreadPoolExecutor(worker_count) as executor:
                yield from prefetch_map(executor, dataset.__getitem__, specs, worker_count)
        else:
            yield from map(dataset.__getitem__, specs)
