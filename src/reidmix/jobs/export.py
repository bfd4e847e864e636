"""Model export. The output is written only after the graph has been reloaded and compared with the model."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from reidmix import outputs
from reidmix.data.reading import read_datasets
from reidmix.deploy.graphs import write_graph
from reidmix.errors import InputError
from reidmix.files import Paths, StrPath, as_paths
from reidmix.jobs.embed import list_decodable_images
from reidmix.jobs.evaluate import evaluate
from reidmix.media.images import ImageLike
from reidmix.media.tensors import load_batch, to_unit_range
from reidmix.models.encoder import Encoder, load
from reidmix.models.header import is_export, resolve_model_path
from reidmix.progress import log

BATCH_SIZES = (1, 2, 33)
MIN_COSINE, MIN_INT8_MEAN_COSINE = 0.9999, 0.9
MIN_CROP_COUNT, MAX_CALIBRATION_IMAGES, MAX_COMPARISON_IMAGES = 32, 128, 256


@dataclass(frozen=True)
class ModelExportResult:
    """The comparison of an export with its source model."""

    path: Path
    image_count: int  # compared images, disjoint from the int8 calibration images
    min_cosine: float
    mean_cosine: float
    nearest_neighbor_agreement: float  # percentage of images whose nearest neighbour is unchanged
    map_scores: dict[str, tuple[float, float]]  # validation set -> (mAP of the model, mAP of the export)


def export(
    out: StrPath,
    model: StrPath | None = None,
    *,
    int8: bool = False,
    crops: Paths = (),
    validate: Paths = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> ModelExportResult:
    """Write `out`, which ends in .onnx or, for OpenVINO, in .xml. `int8` is calibrated on `crops`, unlabelled images.

    The model and the export are both scored on `validate`, labelled data.
    """
    path, validation_paths, crops = Path(out), as_paths(validate), as_paths(crops)
    for file in _list_output_files(path):
        outputs.check_replaceable(file, overwrite)
    resolve_model_path(model)
    read_datasets(validation_paths)  # fail early on an invalid dataset
    calibration_images, comparison_images = _split_crops(list_decodable_images(crops) if crops else [], int8)
    encoder = load(model, device="cpu", precision="fp32", settings=settings)
    batches = [
        _load_input_batch(calibration_images[start : start + 4], encoder)
        for start in range(0, len(calibration_images), 4)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as temporary_directory:
        log.info("Writing the graph" + (f", in int8 from {len(calibration_images)} crops" if int8 else ""))
        temporary_path = Path(temporary_directory) / f"model{path.suffix.lower()}"
        write_graph(encoder.model, temporary_path, batches)
        log.info("Comparing the exported graph with the model")
        result = _compare_encoders(
            path, encoder, load(temporary_path, precision="fp32"), comparison_images, validation_paths
        )
        if not (result.mean_cosine >= MIN_INT8_MEAN_COSINE if int8 else result.min_cosine >= MIN_COSINE):
            cosines = f"mean cosine {result.mean_cosine:.5f}, minimum {result.min_cosine:.5f}"
            raise InputError(
                f"{path}: not written, because the export's embeddings differ from the model's ({cosines})"
            )
        for temporary_file, file in zip(_list_output_files(temporary_path), _list_output_files(path), strict=True):
            with temporary_file.open("rb") as source, outputs.open_output(file, overwrite, private=False) as target:
                shutil.copyfileobj(source, target)
    return result


def _load_input_batch(images: Iterable[ImageLike], encoder: Encoder) -> Tensor:
    return to_unit_range(load_batch(images, encoder.size), encoder.hardware.device)


def _list_output_files(path: Path) -> list[Path]:
    if not is_export(path):
        raise InputError(f"{path}: --out must name a .onnx file or, for OpenVINO, a .xml file")
    return [path.with_suffix(".bin"), path] if path.suffix.lower() == ".xml" else [path]


def _split_crops(crops: list[Path], int8: bool) -> tuple[list[Path], list[ImageLike]]:
    """Split `crops` into calibration and comparison images. Unless `int8`, pad the latter with smooth random images."""
    rng, min_count = np.random.default_rng(0), sum(BATCH_SIZES)
    if int8 and len(crops) < MIN_CROP_COUNT:
        raise InputError(f"--int8 needs --crops with at least {MIN_CROP_COUNT} images of people, not {len(crops)}")
    shuffled = [crops[index] for index in rng.permutation(len(crops))]
    calibration_images = shuffled[: min(MAX_CALIBRATION_IMAGES, len(crops) // 2)] if int8 else []
    comparison_images: list[ImageLike] = [
        *shuffled[len(calibration_images) :][: MAX_COMPARISON_IMAGES if int8 else min_count]
    ]
    if not int8:
        comparison_images += map(
            Image.fromarray, rng.integers(0, 256, (min_count - len(comparison_images), 8, 4, 3), np.uint8)
        )
    return calibration_images, comparison_images


def _compare_encoders(
    path: Path, original: Encoder, exported: Encoder, images: list[ImageLike], validation_paths: list[Path]
) -> ModelExportResult:
    offsets = np.cumsum((0, *BATCH_SIZES)).tolist()
    embed = exported.model.network.build_embed_fn()  # bypass the encoder, which would split a batch among its workers
    chunks = [
        embed(_load_input_batch(batch, exported)).numpy()
        for start, end in pairwise(offsets)
        if (batch := images[start:end])
    ]
    expected, actual = original.embed(images), np.concatenate([*chunks, exported.embed(images[offsets[-1] :])])
    if not np.allclose(norms := np.linalg.norm(actual, axis=1), 1, atol=1e-3):
        raise InputError(f"{path}: not written, because its L2 norms are {norms.min()} to {norms.max()}, not 1")
    cosines = (expected * actual).sum(1)
    neighbors = [(vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1) for vectors in (expected, actual)]
    original_scores, exported_scores = (
        evaluate(validation_paths, encoder).targets if validation_paths else [] for encoder in (original, exported)
    )
    map_scores = {
        expected_score.name: (expected_score.map, actual_score.map)
        for expected_score, actual_score in zip(original_scores, exported_scores, strict=True)
    }
    agreement = 100 * float(np.mean(neighbors[0] == neighbors[1]))
    return ModelExportResult(path, len(images), float(cosines.min()), float(cosines.mean()), agreement, map_scores)
