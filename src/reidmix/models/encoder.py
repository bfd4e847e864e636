"""The public encoder, which maps images to unit vectors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reidmix.distributed import get_world
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.matching.similarity import FloatArray
from reidmix.media.boxes import clip_boxes, crop_boxes, validate_pixel_boxes
from reidmix.media.images import Channels, ImageLike, check_channels, is_array, read_image, to_uint8_pixels
from reidmix.media.prefetching import prefetch_pixels
from reidmix.media.tensors import Size, load_pixels
from reidmix.models.compiled import open_compiled_runner
from reidmix.models.header import is_export, resolve_model_path
from reidmix.models.runner import Runner, get_default_batch_size
from reidmix.progress import Progress
from reidmix.runtime.cpu_workers import (
    compute_balanced_batch_size,
    get_worker_count,
    parallel_map,
    raise_malloc_thresholds,
)
from reidmix.runtime.device_config import DeviceConfig

if TYPE_CHECKING:
    from reidmix.models.model_file import Model
    from reidmix.models.network import NetworkOutput
    from reidmix.runtime.device import Hardware


class Encoder:
    """Embeds crops of people. The inner product of two embeddings is their cosine similarity.

    Threads may share an encoder.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self.header = runner, runner.header
        raise_malloc_thresholds()

    @classmethod
    def from_model(cls, model: Model, hardware: Hardware) -> Self:
        """Create an encoder for an in-memory `model`."""
        from reidmix.models.torch_runner import TorchRunner

        return cls(TorchRunner(model, hardware))

    @property
    def model(self) -> Model:
        """The model with its torch network. This property and `hardware` import torch, which embedding may not need."""
        return self._runner.get_torch_model()[0]

    @property
    def hardware(self) -> Hardware:
        return self._runner.get_torch_model()[1]

    @property
    def dim(self) -> int:
        return self._runner.dim

    @property
    def size(self) -> Size:
        """The height and width to which images are resized."""
        return self.header.size

    def embed(
        self, images: ImageLike | Iterable[ImageLike], *, channels: Channels = "rgb", batch_size: int | None = None
    ) -> NDArray[np.float32]:
        """Return unit embeddings (N, dim). An image is a path, encoded bytes, a PIL image, an array or a tensor.

        An unreadable image raises InputError, so row indices always match the input. `channels` is the colour order of
        arrays and tensors.
        """
        return self._encode_images(as_images(images), channels, batch_size, mix=True)[0]

    @overload
    def embed_boxes(
        self, frame: ImageLike, xyxy: ArrayLike, *, channels: Channels, return_valid: Literal[False] = False
    ) -> NDArray[np.float32]: ...

    @overload
    def embed_boxes(
        self, frame: ImageLike, xyxy: ArrayLike, *, channels: Channels, return_valid: Literal[True]
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]: ...

    def embed_boxes(
        self, frame: ImageLike, xyxy: ArrayLike, *, channels: Channels, return_valid: bool = False
    ) -> NDArray[np.float32] | tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return one unit vector for each box (left, top, right, bottom, in pixels) of a frame.

        A box with no pixel in the frame gets a random embedding, which matches no other; `return_valid` also returns a
        mask of the valid boxes. `channels` is the colour order if the frame is an array: "bgr" from OpenCV.
        """
        image = to_uint8_pixels(frame) if is_array(frame) else np.asarray(read_image(frame))
        pixel_boxes, valid = clip_boxes(validate_pixel_boxes(xyxy), image.shape[1], image.shape[0])
        embeddings = np.empty((len(valid), self.dim), np.float32)
        crop_channels = "rgb" if channels == "bgr" and not is_array(frame) else channels
        embeddings[valid] = self.embed(crop_boxes(image, pixel_boxes[valid]), channels=crop_channels)
        if not valid.all():
            embeddings[~valid] = _generate_random_embeddings(embeddings[valid], int((~valid).sum()))
        return (embeddings, valid) if return_valid else embeddings

    def encode_distributed(self, images: Sequence[ImageLike]) -> NetworkOutput:
        """Return the network's output before `mix_features`. Under `torchrun` this is a collective call: each rank
        encodes a shard.
        """
        import torch

        from reidmix.models.network import NetworkOutput

        shard_outputs = self._encode_images(images[get_world().shard(len(images))], "rgb", None, mix=False)
        return NetworkOutput(
            *(get_world().all_gather(torch.from_numpy(output), len(images)) for output in shard_outputs)
        )

    def _encode_images(
        self, images: Sequence[ImageLike], channels: Channels, batch_size: int | None, mix: bool
    ) -> list[FloatArray]:
        check_channels(channels)
        if batch_size is None:
            batch_size = get_default_batch_size(self.size, self._runner.on_cpu)
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        outputs, offset = [np.empty((0, self.dim), np.float32), np.empty(0, np.float32)], 0
        with Progress("Embedding", len(images)) as progress:
            for batch_outputs in self._run_batches(images, channels, batch_size, mix):
                if not offset:
                    outputs = [
                        np.empty((len(images), *batch_output.shape[1:]), batch_output.dtype)
                        for batch_output in batch_outputs
                    ]
                for array, batch_output in zip(outputs, batch_outputs, strict=True):
                    array[offset : offset + len(batch_output)] = batch_output
                offset += len(batch_outputs[0])
                progress.advance(len(batch_outputs[0]))
        return outputs

    def _run_batches(
        self, images: Sequence[ImageLike], channels: Channels, batch_size: int, mix: bool
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        run = partial(self._runner, mix=mix)
        worker_count = get_worker_count(len(images)) if self._runner.on_cpu else 1
        if worker_count > 1:
            batch_size = compute_balanced_batch_size(len(images), batch_size, worker_count)
        batches = [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
        if (decoder_count := self._runner.decoder_count) and len(batches) > 1:
            yield from map(run, prefetch_pixels(batches, self.size, channels, decoder_count))
        else:
            yield from parallel_map(lambda batch: run(load_pixels(batch, self.size, channels)), batches, worker_count)


def _generate_random_embeddings(existing: NDArray[np.float32], count: int) -> NDArray[np.float64]:
    """Return `count` unit vectors orthogonal to `existing` and to each other, as far as the dimension allows.

    They are not seeded, because a seeded vector would match itself in the next frame.
    """
    vectors = np.random.default_rng().standard_normal((count, existing.shape[1]))
    orthonormal = np.linalg.qr(np.concatenate([existing, vectors])[: existing.shape[1] // 2].T)[0].T[len(existing) :]
    vectors[: len(orthonormal)] = orthonormal
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def as_images(images: Any) -> list[ImageLike]:
    """Return `images`, a single image or an iterable of images, as a list."""
    is_single_image = (
        images.ndim in (2, 3)
        if is_array(images)
        else not isinstance(images, Iterable) or isinstance(images, str | bytes)
    )
    return [images] if is_single_image or isinstance(images, bytearray | memoryview) else list(images)


def load(
    model: StrPath | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Encoder:
    """Open a bundled model, a run directory, a model file or an export, by default on the fastest device and precision.

    `settings` selects a variant that needs no retraining, such as `{"model.voting": False}`.
    """
    device_config = DeviceConfig(device, precision)
    if not (settings or is_export(model)) and (
        runner := open_compiled_runner(resolve_model_path(model), device_config)
    ):
        return Encoder(runner)

    from reidmix.models import exported, model_file

    if model is not None and is_export(model):
        if settings:
            raise InputError(f"{model}: an export's settings cannot be changed; set them when exporting")
        hardware = DeviceConfig("cpu" if device == "auto" else device, precision).resolve_hardware()
        return Encoder.from_model(exported.read_exported_model(Path(model), hardware), hardware)
    hardware = device_config.resolve_hardware()
    return Encoder.from_model(model_file.read_model(model, hardware, settings or {}), hardware)


def as_encoder(model: Encoder | StrPath | None) -> Encoder:
    return model if isinstance(model, Encoder) else load(model)
