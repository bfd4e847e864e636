"""Train the bundled models: a large teacher, a CLIP student of it, and a small CNN from that. It is meant for a GPU.

    python benchmarks/train_family.py OUT SOURCE... --unlabelled DIRECTORY... --validate DATA... --clothing FILE.csv...
        [--only NAME] [--scale 0.01] [--set KEY=VALUE]

Each model is written to OUT/NAME.safetensors in fp16 as soon as it is finished, and a teacher is read from there. Its
validation scores are printed, also with the lower third of each query occluded. Repeat the command to resume.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import create_parser

import reidmix
from reidmix.data.reading import read_dataset, read_unlabelled
from reidmix.files import open_atomic
from reidmix.matching.similarity import sample_evenly
from reidmix.media.images import read_image
from reidmix.models import model_file
from reidmix.models.header import resolve_model_path
from reidmix.models.model_file import Model
from reidmix.settings import parse_changes
from reidmix.training.augment import DEGRADED_CAMERA_AUGMENTATION

LARGE = {
    "model.backbone": "timm/vit_large_patch14_clip_224.openai",
    "data.images": "all",
    "data.size": [252, 126],
    "data.people": 64,
    "schedule.low_resolution_first": False,
}
ONLINE = {
    "data.images": "all",
    "data.live": True,
    "data.batch": 256,
    "data.balance": 0.5,
    "augment": DEGRADED_CAMERA_AUGMENTATION.model_dump() | {"recolour": 0.15},
}
# Name -> teacher, method, steps and settings.
FAMILY = {
    "large": (None, "moda", 2400, LARGE),
    "default": ("large", "clip-student", 3600, ONLINE),
    "fast": ("default", "student", 12_776, ONLINE | {"schedule.rate": 2e-3, "schedule.optimizer": "muon"}),
}
ALIGNMENT_IMAGE_COUNT = 2000  # per source


def format_validation_scores(encoder: reidmix.Encoder, data: Path) -> str:
    samples = read_dataset(data).test_samples
    images = [read_image(sample.path) for sample in samples]
    gallery = encoder.embed(images)
    for image in images:
        image.paste("grey", (0, 2 * image.height // 3, *image.size))
    labels = {"ids": [sample.person for sample in samples], "cameras": [sample.camera for sample in samples]}
    label_arguments = {f"{side}_{kind}": values for side in ("query", "gallery") for kind, values in labels.items()}
    full_map, occluded_map = (
        reidmix.score(query, gallery, **label_arguments).map for query in (gallery, encoder.embed(images))
    )
    return f"{data.name}: mAP {full_map:.1f}, and {occluded_map:.1f} with a third occluded"


@torch.no_grad()
def align_projection(student: reidmix.Encoder, reference: reidmix.Encoder, sources: list[Path]) -> Model:
    """Return a CLIP student whose head is rotated (orthogonal Procrustes) into the embedding space of `reference`.

    The head's rank is at most the backbone's width. If `reference` has that many dimensions or more, no cosine changes.
    The rotation lets the students of `reference` continue with this model as their teacher.
    """
    datasets = [read_unlabelled(source).samples for source in sources]
    paths = [
        samples[index].path for samples in datasets for index in sample_evenly(len(samples), ALIGNMENT_IMAGE_COUNT)
    ]
    student_embeddings, reference_embeddings = (
        torch.from_numpy(encoder.embed(paths)).double() for encoder in (student, reference)
    )
    head = student.model.network.projection
    basis, weight = torch.linalg.qr(head.weight.cpu().double())
    left, _, right = torch.linalg.svd(reference_embeddings.T @ student_embeddings @ basis, full_matrices=False)
    weight = left @ right @ weight
    head.weight = torch.nn.Parameter((weight / weight.norm(dim=1).mean()).float())  # fine-tuning expects unit rows
    config = student.header.config.copy_with_changes({"dim": len(weight)})
    return replace(student.model, header=student.header.model_copy(update={"config": config, "probes": None}))


def train_model(name: str, options: argparse.Namespace) -> Path:
    teacher, method, steps, settings = FAMILY[name]
    return reidmix.train(
        options.sources + (options.unlabelled if teacher else []),
        options.out / f"run-{name}",
        method=method,
        teacher=teacher and options.out / f"{teacher}.safetensors",
        settings=settings | parse_changes(options.overrides),
        steps=max(1, round(options.scale * steps)),
        validate=options.validate,
    )


def package_model(
    name: str, trained: Path, file: Path, reference: Path, sources: list[Path], labels: list[Path]
) -> None:
    """Write `trained` to `file` in fp16, with probes fitted on `labels`. `default` is first aligned to `reference`."""
    encoder = reidmix.load(trained)
    model = align_projection(encoder, reidmix.load(reference), sources) if name == "default" else encoder.model
    with TemporaryDirectory() as directory, open_atomic(file) as output_file:
        model_file.save_model(model, unprobed_path := Path(directory, "plain"))
        reidmix.fit_probes(labels, probed_path := Path(directory, "probed"), unprobed_path)
        output_file.write(model_file.serialize_model(reidmix.load(probed_path).model, half=True))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--unlabelled", type=Path, nargs="+", default=[], help="more images, for the students")
    parser.add_argument("--validate", type=Path, nargs="+", required=True)
    parser.add_argument("--clothing", type=Path, nargs="+", required=True, help="from clothing_labels.py")
    parser.add_argument("--only", choices=FAMILY)
    parser.add_argument("--scale", type=float, default=1, help="multiplier for each model's step count")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("reidmix").setLevel(logging.INFO)
    for name in [options.only] if options.only else FAMILY:
        if not (file := options.out / f"{name}.safetensors").exists():
            package_model(
                name, train_model(name, options), file, resolve_model_path(name), options.sources, options.clothing
            )
            encoder = reidmix.load(file)
            print(
                f"{file}: {'; '.join(format_validation_scores(encoder, data) for data in options.validate)}", flush=True
            )


if __name__ == "__main__":
    main()
