"""Settings shared by all methods. Each method's module defines its own settings and its recipe.

A run resumes with the settings in its `run.json`, and a setting that is missing there takes its class default. So a new
setting's class default must keep the old behaviour. A recipe enables it with its own instance of the class.
"""

from typing import Literal

from pydantic import Field, field_validator

from reidmix.models.configs import NetworkConfig
from reidmix.settings import Proportion, Settings
from reidmix.training.augment import Augment


class DataConfig(Settings):
    images: Literal["train", "all"] = Field("train", description="Use each source's `train` split, or `all` images.")
    size: tuple[int, int] = Field((256, 128), description="Input height and width, from 16 to 1,024 pixels.")

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: tuple[int, int]) -> tuple[int, int]:
        if not all(16 <= side <= 1024 for side in size):
            raise ValueError("height and width must be between 16 and 1024")
        return size

    @property
    def needs_labels(self) -> bool:
        return True


class PkDataConfig(DataConfig):
    people: int = Field(16, ge=2, le=4096, description="P of the P×K sampler: identities in a batch of P×K images.")
    images_per_person: int = Field(4, ge=2, le=64, description="K of the P×K sampler: images of each identity.")


class AdamSchedule(Settings):
    """Adam, with a linear warm-up and cosine decay. Epoch counts scale proportionally in a shortened run."""

    epochs: int = Field(60, ge=1, description="Length of the full schedule.")
    rate: float = Field(3e-4, gt=0, description="Peak learning rate.")
    warmup_epochs: float = Field(5, ge=0, description="Linear warm-up, from a tenth of the learning rate.")
    weight_decay: float = Field(1e-4, ge=0, description="Weight decay: Adam's for the papers, AdamW's otherwise.")
    beta2: float = Field(0.999, ge=0, lt=1, description="Adam's β₂.")


class ResizingSchedule(AdamSchedule):
    low_resolution_first: bool = Field(True, description="Use progressive resizing in a shortened run.")


class StepSchedule(ResizingSchedule):
    """Step decay, as in both papers."""

    drop_epochs: tuple[float, ...] = Field((30, 50), description="Milestones: each divides the learning rate by 10.")
    hasten: bool = Field(True, description="In a shortened run, raise the learning rate, decay later and lower β₂.")
    rate_boost: float = Field(3, ge=1, description="The largest factor by which that raises the learning rate.")
    visits: int = Field(
        3, ge=0, description="A shortened run keeps only as many identities as it can sample this often. 0 keeps all."
    )


class MetricLosses(Settings):
    triplet_margin: float = Field(0.3, ge=0, description="Margin of the batch-hard triplet loss.")
    smoothing: Proportion = Field(0.1, description="Label smoothing of every cross-entropy over identities.")


class Recipe(Settings):
    """Every setting of a run."""

    method: str
    base: Literal["paper", "default"]
    data: DataConfig
    augment: Augment
    model: NetworkConfig
    schedule: AdamSchedule
