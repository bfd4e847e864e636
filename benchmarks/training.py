"""Time a training step, from files on disk to updated weights, against the peers' at the same batch and image size.

    python benchmarks/training.py A B C [--clip-reid DIRECTORY] [--torchreid DIRECTORY] [--size 256 128]

A, B and C are labelled sources. --clip-reid times MoDA's two stages, and --torchreid times RaMoE and its baseline.
Both sides of stage 1 start from cached image features, and take the same number of steps per epoch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import peers
import torch
from common import create_parser
from peer_training import ClipReid, create_pk_sampler, step_optimizer
from PIL import Image
from plain_moda import PlainModa
from racing import Jobs, compare_timings
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from reidmix.cli.allocator import disable_malloc_trimming
from reidmix.data.reading import read_datasets
from reidmix.jobs.train import create_method
from reidmix.media.tensors import Size
from reidmix.methods.recipes import PAPER_RECIPES
from reidmix.runtime.device import select_hardware
from reidmix.training.dataloader import BatchSpec, Loader
from reidmix.training.samplers import TrainSet

PROCESS_EXIT_STACK = ExitStack()  # never closed: a candidate's process exits when the comparison ends


def build_warmed_up_jobs(step: Callable[[], object]) -> Jobs:
    """Warm up `step` and return its job. On a GPU a job runs several steps, so that work is queued as in training."""
    step_count = select_hardware().max_queued_steps
    for _ in range(max(2, step_count)):
        step()
    return {f"{step_count} steps" if step_count > 1 else "A step": lambda: [step() for _ in range(step_count)]}


def prepare_reidmix(train_set: TrainSet, size: Size, method: str, stage_index: int, precision: str = "auto") -> Jobs:
    PROCESS_EXIT_STACK.enter_context(disable_malloc_trimming())
    trainer = create_method(
        PAPER_RECIPES[method].copy_with_changes({"data.size": size}), train_set, select_hardware(precision=precision), 0
    )
    stage = trainer.create_state(trainer.build_plan(trainer.full_steps)).stages[stage_index]
    batches = enumerate(stage.iter_batches(0))
    return build_warmed_up_jobs(lambda: stage.step(*next(batches)))


def prepare_clip_reid_stage_1(train_set: TrainSet, size: Size, checkout_directory: Path) -> Jobs:
    return build_warmed_up_jobs(
        ClipReid(train_set, size, checkout_directory).build_stage_1_step(torch.randn(len(train_set), 512))
    )


def prepare_plain_moda(train_set: TrainSet, size: Size, checkout_directory: Path) -> Jobs:
    visual = peers.load_clip_reid(checkout_directory, size, 2, hardware := select_hardware())[0].image_encoder
    model = PlainModa(visual, len(train_set.source_names), len(train_set.labels_by_source[0])).to(hardware.device)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-4)
    batch_specs = (
        BatchSpec(index, images, size)
        for index, images in zip(count(), create_pk_sampler(train_set, train_set.labels_by_source[0]))
    )
    batches = Loader(train_set, 0, hardware).iter_batches(batch_specs, PAPER_RECIPES["moda"].augment)

    def step() -> None:
        _, people, pixels = next(batches)
        with peers.autocast(hardware, hardware.precision):
            loss = model(2 * pixels - 1, people)
        step_optimizer(optimizer, loss)

    return build_warmed_up_jobs(step)


class TransformedDataset(Dataset):
    def __init__(self, train_set: TrainSet, transform: Callable[[Image.Image], Tensor]) -> None:
        self.train_set, self.transform = train_set, transform

    def __getitem__(self, image_index: int) -> tuple[Tensor, int]:
        return self.transform(
            Image.open(self.train_set.samples[image_index].path).convert("RGB")
        ), self.train_set.image_labels[image_index]


def prepare_torchreid(train_set: TrainSet, size: Size, checkout_directory: Path, precision: str) -> Jobs:
    """Prepare torchreid's ResNet-50 (last stride 1, 512-d feature, as in reidmix) with its triplet engine's losses."""
    hardware, person_count = select_hardware(), len(train_set.images_by_label)
    module_names = ("models/resnet", "data/transforms", "losses/hard_mine_triplet_loss", "losses/cross_entropy_loss")
    resnet, transforms, triplet, entropy = (
        peers.import_file(checkout_directory / "torchreid" / f"{name}.py") for name in module_names
    )
    model = resnet.resnet50_fc512(person_count, "triplet", pretrained=False).to(hardware.device)
    transform = transforms.build_transforms(*size, ["random_flip", "random_crop", "color_jitter"])[0]
    classification_loss, triplet_loss = (
        entropy.CrossEntropyLoss(person_count, use_gpu=hardware.device.type == "cuda"),
        triplet.TripletLoss(),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, weight_decay=5e-4)
    worker_options = {"num_workers": 4, "pin_memory": True} if hardware.num_workers else {}
    sampler = create_pk_sampler(train_set, range(person_count))
    batches = iter(DataLoader(TransformedDataset(train_set, transform), batch_sampler=sampler, **worker_options))

    def step() -> None:
        pixels, labels = (tensor.to(hardware.device) for tensor in next(batches))
        with peers.autocast(hardware, precision):
            logits, features = model(pixels)
        step_optimizer(optimizer, classification_loss(logits.float(), labels) + triplet_loss(features.float(), labels))

    return build_warmed_up_jobs(step)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sources", type=Path, nargs=3)
    parser.add_argument("--clip-reid", type=Path)
    parser.add_argument("--torchreid", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 128), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    shared_arguments = (
        TrainSet({source.name: source.train for source in read_datasets(options.sources)}),
        tuple(options.size),
    )
    if options.clip_reid:
        prepare_peer = partial(prepare_clip_reid_stage_1, *shared_arguments, options.clip_reid)
        compare_timings(
            {"Stage 1": partial(prepare_reidmix, *shared_arguments, "moda", 1), "CLIP-ReID's": prepare_peer},
            options.turns,
        )
        prepare_reference = partial(prepare_plain_moda, *shared_arguments, options.clip_reid)
        stage_2 = {
            f"Stage 2, {precision}": partial(prepare_reidmix, *shared_arguments, "moda", 2, precision)
            for precision in peers.list_reidmix_precisions(select_hardware())
        }
        compare_timings(stage_2 | {"Written plainly": prepare_reference}, options.turns)
    if options.torchreid:
        candidates = {
            method: partial(prepare_reidmix, *shared_arguments, method, 0) for method in ("ramoe", "baseline")
        }
        for precision in peers.list_peer_precisions(select_hardware()):
            candidates[f"torchreid, {precision}"] = partial(
                prepare_torchreid, *shared_arguments, options.torchreid, precision
            )
        compare_timings(candidates, options.turns)


if __name__ == "__main__":
    main()
