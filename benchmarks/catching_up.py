"""Train for a given time and score on validation sets: the default recipe, or CLIP-ReID's two stages.

    python benchmarks/catching_up.py A B C --validate D --minutes 60 --clip-reid DIRECTORY
    python benchmarks/catching_up.py A B C --validate D --minutes 3 --minutes 6

reidmix runs as a command, and its minutes include start-up and data validation. CLIP-ReID's are its steps alone,
which are timed first and then fixed in number. Both its stages keep their default learning rates: its warm-ups and
decays are designed for far longer runs.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peers
import torch
from common import create_parser
from peer_training import ClipReid

import reidmix
from reidmix.cli.allocator import disable_malloc_trimming
from reidmix.data.reading import read_datasets
from reidmix.training.samplers import TrainSet

STAGE_1_SHARE = 1 / 6


def estimate_step_count(seconds: float, step: Callable[[], object]) -> int:
    step()
    start_time = time.perf_counter()
    step()
    return max(1, round(seconds / (time.perf_counter() - start_time)))


def train_clip_reid(create_peer: Callable[[], ClipReid], minutes: float) -> tuple[reidmix.Encoder, str]:
    timing_peer = create_peer()
    stage_1_steps = estimate_step_count(
        60 * minutes * STAGE_1_SHARE, timing_peer.build_stage_1_step(torch.randn(len(timing_peer.train_set), 512))
    )
    stage_2_steps = estimate_step_count(
        60 * minutes * (1 - STAGE_1_SHARE), timing_peer.build_stage_2_step(torch.randn(timing_peer.person_count, 512))
    )
    del timing_peer
    print(plan := f"{stage_1_steps} steps of stage 1 and {stage_2_steps} of stage 2", file=sys.stderr)
    peer = create_peer()
    step = peer.build_stage_1_step(peer.compute_image_features())
    for _ in range(stage_1_steps):
        step()
    step = peer.build_stage_2_step(peer.compute_text_features())
    for _ in range(stage_2_steps):
        step()
    return peers.wrap_as_encoder(peer.embed, 1280, peer.size), plan


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--validate", type=Path, action="append", required=True)
    parser.add_argument("--minutes", type=float, action="append", required=True)
    parser.add_argument("--clip-reid", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(128, 64), help="CLIP-ReID's height and width")
    parser.add_argument("--people", type=int, default=130, help="of each source, for CLIP-ReID")
    options = parser.parse_args()
    for minutes in options.minutes:
        if options.clip_reid:
            train_set = TrainSet({source.name: source.train for source in read_datasets(options.sources)})
            arguments = (
                train_set.sample_people(options.people, np.random.default_rng(0)),
                tuple(options.size),
                options.clip_reid,
            )
            with disable_malloc_trimming():
                encoder, description = train_clip_reid(partial(ClipReid, *arguments), minutes)
        else:
            with TemporaryDirectory() as run_directory:
                start_time, command = time.perf_counter(), [sys.executable, "-m", "reidmix", "train", *options.sources]
                subprocess.run(
                    [*command, "--minutes", str(minutes), "--out", run_directory], check=True, stdout=sys.stderr
                )
                description, encoder = (
                    f"{(time.perf_counter() - start_time) / 60:.1f} minutes",
                    reidmix.load(run_directory),
                )
        scores = " | ".join(f"{target.map:.1f}" for target in reidmix.evaluate(options.validate, encoder).targets)
        print(f"| --minutes {minutes:g} | {description} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
