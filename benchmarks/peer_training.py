"""CLIP-ReID's training steps, built from its model, losses and optimisers. Its own training loops require a GPU."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import peers
import torch
from PIL import Image
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn import functional as F
from torchvision import transforms

from reidmix.media.tensors import Size, load_batch, to_unit_range
from reidmix.runtime.device import select_hardware
from reidmix.training.samplers import Indices, TrainSet, sample_pk_batches, sample_random_batches

Step = Callable[[], None]


def create_pk_sampler(train_set: TrainSet, people: range) -> Iterator[Indices]:
    return sample_pk_batches(train_set, people, 16, 4, np.random.default_rng(0))


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class ClipReid:
    def __init__(self, train_set: TrainSet, size: Size, checkout_directory: Path) -> None:
        torch.manual_seed(0)
        self.train_set, self.size, self.person_count, self.hardware = (
            train_set,
            size,
            len(train_set.images_by_label),
            select_hardware(),
        )
        self.model, self.settings = peers.load_clip_reid(checkout_directory, size, self.person_count, self.hardware)

    def _forward(self, *args: Tensor, **kwargs: object) -> Tensor:
        with peers.autocast(self.hardware, self.hardware.precision):
            return self.model(*args, **kwargs)

    def _open_image(self, image_index: int) -> Image.Image:
        return Image.open(self.train_set.samples[image_index].path).convert("RGB")

    @torch.no_grad()
    def compute_image_features(self) -> Tensor:
        chunks = np.array_split(range(len(self.train_set)), 1 + len(self.train_set) // 16)
        batches = (
            to_unit_range(load_batch(map(self._open_image, chunk), self.size), self.hardware.device) for chunk in chunks
        )
        return torch.cat([self._forward(2 * pixels - 1, get_image=True).float() for pixels in batches])

    @torch.no_grad()
    def compute_text_features(self) -> Tensor:
        labels = torch.arange(self.person_count, device=self.hardware.device)
        return torch.cat([self._forward(label=chunk, get_text=True).float() for chunk in labels.split(64)])

    @torch.no_grad()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        self.model.eval()
        return F.normalize(self._forward(self.hardware.to_device(2 * pixels - 1)).float()).cpu().numpy()

    def build_stage_1_step(self, image_features: Tensor) -> Step:
        from loss.supcontrast import SupConLoss
        from solver.make_optimizer_prompt import make_optimizer_1stage

        to_device, cached_features = self.hardware.to_device, image_features.to(self.hardware.device)
        contrastive_loss, optimizer = SupConLoss(self.hardware.device), make_optimizer_1stage(self.settings, self.model)
        batches = sample_random_batches(
            range(len(self.train_set)), self.settings.SOLVER.STAGE1.IMS_PER_BATCH, np.random.default_rng(0)
        )

        def step() -> None:
            batch = next(batches)
            images, labels = cached_features[to_device(batch)], to_device(self.train_set.image_labels[batch])
            texts = self._forward(label=labels, get_text=True).float()
            step_optimizer(
                optimizer,
                contrastive_loss(images, texts, labels, labels) + contrastive_loss(texts, images, labels, labels),
            )

        return step

    def build_stage_2_step(self, text_features: Tensor) -> Step:
        from loss.make_loss import make_loss
        from solver.make_optimizer_prompt import make_optimizer_2stage

        device, input_settings = self.hardware.device, self.settings.INPUT
        with peers.redirect_cuda_calls(device):
            loss_function, centres = make_loss(self.settings, self.person_count)
        optimizer, texts = make_optimizer_2stage(self.settings, self.model, centres)[0], text_features.to(device)
        batches, random_erasing = (
            create_pk_sampler(self.train_set, range(self.person_count)),
            RandomErasing(input_settings.RE_PROB, mode="pixel", device="cpu"),
        )
        random_crop = transforms.RandomCrop(self.size, round(input_settings.PADDING * self.size[0] / 256))
        transform = transforms.Compose(
            [transforms.Resize(self.size, 3), transforms.RandomHorizontalFlip(), random_crop, transforms.ToTensor()]
        )

        def step() -> None:
            batch = next(batches)
            pixels = torch.stack(
                [random_erasing(2 * transform(self._open_image(image_index)) - 1) for image_index in batch]
            ).to(device)
            labels = self.hardware.to_device(self.train_set.image_labels[batch])
            with peers.autocast(self.hardware, self.hardware.precision), peers.redirect_cuda_calls(device):
                logits, features, projected = self.model(pixels, labels)
                total_loss = loss_function(logits, features, labels, None, projected @ texts.T)
            step_optimizer(optimizer, total_loss)

        return step
