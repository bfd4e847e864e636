"""Time embedding, from files or a frame to unit vectors, against CLIP-ReID and OSNet.

    python benchmarks/embedding.py CROPS --model default [--model MODEL]... [--clip-reid DIRECTORY] [--osnet FILE.onnx]

CLIP-ReID runs at its own input size, through its own loader. OSNet runs at its own size on both runtimes,
with reidmix's decoding and resizing.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from common import create_parser
from PIL import Image
from racing import Jobs, compare_timings
from torch.utils.data import DataLoader
from torchvision import transforms

import reidmix
from reidmix.media.boxes import crop_boxes
from reidmix.media.listing import expand_image_paths
from reidmix.runtime.device import select_hardware

CLIP_REID_SIZE = (256, 128)
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
BOXES = np.array([[200 * index, 300, 200 * index + 50 + 10 * index, 425 + 25 * index] for index in range(8)])


def build_jobs(files: list[Path], embed_files: Callable[..., object], embed_boxes: Callable[..., object]) -> Jobs:
    embed_boxes(FRAME, BOXES)
    if torch.cuda.is_available():  # kernels are selected on the first use of each shape
        embed_files(files)
    return {
        f"{len(files):,} files": partial(embed_files, files),
        "A frame's 8 boxes": partial(embed_boxes, FRAME, BOXES),
        "One box": partial(embed_boxes, FRAME, BOXES[4:5]),
    }


def prepare_reidmix(files: list[Path], load_encoder: Callable[[], reidmix.Encoder]) -> Jobs:
    encoder = load_encoder()
    return build_jobs(files, encoder.embed, partial(encoder.embed_boxes, channels="bgr"))


def prepare_clip_reid(files: list[Path], checkout_directory: Path, size: tuple[int, int], precision: str) -> Jobs:
    model, settings = peers.load_clip_reid(checkout_directory, size, 2, hardware := select_hardware())
    from datasets.bases import ImageDataset

    normalize = transforms.Normalize(settings.INPUT.PIXEL_MEAN, settings.INPUT.PIXEL_STD)
    transform = transforms.Compose([transforms.Resize(size), transforms.ToTensor(), normalize])
    model.eval()

    def embed_pixels(pixels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), peers.autocast(hardware, precision):
            return torch.nn.functional.normalize(model(pixels.to(hardware.device)).float()).cpu()

    def embed_files(paths: list[Path]) -> torch.Tensor:
        images = ImageDataset([(str(path), 0, 0, 0) for path in paths], transform)
        loader = DataLoader(images, settings.TEST.IMS_PER_BATCH, num_workers=settings.DATALOADER.NUM_WORKERS)
        return torch.cat([embed_pixels(batch[0]) for batch in loader])

    def embed_boxes(frame: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        return embed_pixels(torch.stack([transform(Image.fromarray(crop)) for crop in crop_boxes(frame, boxes)]))

    return build_jobs(files, embed_files, embed_boxes)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--clip-reid", type=Path)
    parser.add_argument("--osnet", type=Path)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    files = expand_image_paths([options.crops])[: options.files]
    candidates = {model: partial(prepare_reidmix, files, partial(reidmix.load, model)) for model in options.model}
    for precision in peers.list_reidmix_precisions(select_hardware())[1:] if options.clip_reid else ():
        load_encoder = partial(reidmix.load, options.model[0], precision=precision)
        candidates[f"{options.model[0]}, {precision}"] = partial(prepare_reidmix, files, load_encoder)
    for precision in peers.list_peer_precisions(select_hardware()) if options.clip_reid else ():
        candidates[f"CLIP-ReID, {precision}"] = partial(
            prepare_clip_reid, files, options.clip_reid, CLIP_REID_SIZE, precision
        )
    for runtime in ("openvino", "onnxruntime") if options.osnet else ():
        candidates[f"OSNet, {runtime}"] = partial(
            prepare_reidmix, files, partial(peers.load_osnet, options.osnet, runtime)
        )
    compare_timings(candidates, options.turns)


if __name__ == "__main__":
    main()
