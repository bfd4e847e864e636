"""Score search by clothing: the models' probes, against CLIP ViT-B/16's own zero-shot search.

    python benchmarks/clothing.py LABELS.csv --model default [--model MODEL]... [--zero-shot]

`clothing_labels.py` writes LABELS.csv. CLIP sees each crop whole, at 224×224, and its text is the mean of four prompts.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import open_clip
import torch
from common import create_parser

import reidmix
from reidmix.jobs.clothing_labels import read_clothing_labels
from reidmix.jobs.fit_probes import ClothingScores, score_descriptions, score_probes
from reidmix.media.tensors import load_batch
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import ModaConfig
from reidmix.models.header import read_header, resolve_model_path
from reidmix.models.lora import CLIP_PIXEL_STATS
from reidmix.runtime.device import select_hardware

PROMPTS = ("a photo of a person wearing {}", "a pedestrian in {}", "a CCTV image of somebody with {}", "{}")


@torch.no_grad()
def score_zero_shot(paths: list[Path], labels: np.ndarray, names: Sequence[str]) -> ClothingScores:
    name = "ViT-B-16-quickgelu"
    clip = open_clip.create_model(name, str(ClipCheckpoint(ModaConfig().backbone).path)).eval()
    tokenize, (mean, std) = open_clip.get_tokenizer(name), torch.tensor(CLIP_PIXEL_STATS).view(2, 3, 1, 1)
    batches = (load_batch(paths[start : start + 8], (224, 224)) / 255 for start in range(0, len(paths), 8))
    with torch.autocast("cpu", enabled=select_hardware("cpu").precision == "bf16"):
        images = torch.cat([clip.encode_image((batch - mean) / std, normalize=True) for batch in batches]).float()

    def rank_images(terms: Sequence[str]) -> np.ndarray:
        description = " and ".join(terms).replace("top", "shirt").replace("bottom", "pants")
        text = clip.encode_text(tokenize([prompt.format(description) for prompt in PROMPTS]), normalize=True).mean(0)
        return (images @ text).argsort(descending=True).numpy()

    return score_descriptions(rank_images, labels, names)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--zero-shot", action="store_true")
    options = parser.parse_args()
    paths, labels = read_clothing_labels([options.labels])
    for model in options.model:
        probes = read_header(resolve_model_path(model)).probes
        print(model, score_probes(probes, reidmix.load(model).embed(paths), labels), flush=True)
    if options.zero_shot:
        print("CLIP, zero-shot", score_zero_shot(paths, labels, probes.names))


if __name__ == "__main__":
    main()
