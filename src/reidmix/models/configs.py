"""The `model.*` settings of each network. Reading a model header imports this module, so it must not import torch."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from reidmix.settings import Settings

MAX_BOTTLENECK = 4096


class NetworkConfig(Settings):
    """The `model.*` settings of a recipe. A model file stores them."""

    load_time_settings: ClassVar[tuple[str, ...]] = ()  # can be overridden when a trained model is loaded
    backbone: str = Field(description="The pretrained [backbone](training.md#backbones).")


class AdapterConfig(NetworkConfig):
    backbone: str = "timm/vit_base_patch16_clip_224.openai"
    bottleneck: int = Field(192, ge=1, le=MAX_BOTTLENECK, description="Hidden width of each adapter.")

    @field_validator("backbone")
    @classmethod
    def _make_local_path_absolute(cls, name: str) -> str:
        return str(Path(name).absolute()) if name and Path(name).is_dir() else name


class ModaConfig(AdapterConfig):
    load_time_settings = ("inference", "expert")

    global_adapter: bool = Field(True, description="Train the global adapter (Table 3).")
    experts: bool = Field(True, description="Train one expert adapter for each source (Table 3).")
    voting: bool = Field(True, description="Train the voting network. Otherwise the experts weigh equally (Table 3).")
    voting_start: int = Field(4, ge=1, description="The first block that votes, counted from 1 (Table 7).")
    voting_width: int = Field(1024, ge=1, le=16384, description="Hidden width of the voting network.")
    voting_temperature: float = Field(1, gt=0, description="Softmax temperature of the votes (Eq. 9).")
    mixing: Literal["block", "concat"] = Field(
        "block", description="Join the global adapter in each `block`, or `concat` its feature at the end (Table 3)."
    )
    inference: Literal["voted", "even", "global"] = Field(
        "voted", description="After training: embed with the `voted` mixture, `even` votes, or the `global` adapter."
    )
    expert: str = Field("", description="After training: use only the expert of the source with this name.")

    @model_validator(mode="after")
    def _validate_adapters(self) -> Self:
        if not (self.global_adapter or self.experts):
            raise ValueError("global_adapter and experts cannot both be off")
        if self.inference == "global" and not self.global_adapter:
            raise ValueError("inference is global, but there is no global adapter")
        return self


class LoraConfig(AdapterConfig):
    experts: bool = Field(False, description="Train one expert adapter for each source, beside the global one.")
    rank: int = Field(32, ge=0, le=1024, description="Rank of LoRA. 0 turns LoRA off.")
    dim: int = Field(
        0, ge=0, le=16384, description="Outputs of a linear head, or 0 for none. Distillation sets it to the teacher's."
    )


class CnnConfig(NetworkConfig):
    pretrained: bool = Field(True, description="Start from the backbone's ImageNet weights.")


class RamoeConfig(CnnConfig):
    load_time_settings = ("voting", "expert", "relevance")

    backbone: str = "resnet50.tv_in1k"
    last_stride: int = Field(1, ge=1, le=2, description="Stride of the backbone's last stage.")
    pooling: Literal["average", "gem"] = Field(
        "average", description="Global pooling: the `average`, or `gem`, a generalised mean with a learned exponent."
    )
    instance_norm: int = Field(
        0, ge=0, le=8, description="Add instance normalisation after this many of the backbone's first stages."
    )
    freeze_norms: bool = Field(False, description="Freeze the backbone's batch-norm statistics.")
    width: int = Field(512, ge=1, le=8192, description="Dimension of each expert's feature.")
    norm_statistics: Literal["own", "all"] = Field(
        "own", description="An expert's batch norm takes its statistics from its `own` source, or from `all` sources."
    )
    weighting: Literal["softmax", "sigmoid"] = Field("softmax", description="σ of Eq. 5: `softmax` or `sigmoid`.")
    mixing: Literal["concat", "sum"] = Field("concat", description="`concat` or `sum` the weighted features (Table 5).")
    voting: bool = Field(True, description="After training: false gives a plain ensemble, and uses no target image.")
    expert: str = Field("", description="After training: use only the expert of the source with this name.")
    relevance: Literal["gallery", "all", "stored"] = Field(
        "gallery", description="After training: take the relevance from the target's `gallery`, or `all` its images."
    )


class StudentConfig(CnnConfig):
    backbone: str = "mobilenetv3_large_100.ra_in1k"
    stage: int = Field(4, ge=1, le=8, description="The last stage of the backbone that is kept. The stem is stage 0.")
    stripes: int = Field(5, ge=1, le=64, description="Horizontal stripes that are pooled separately.")
    dim: int = Field(0, ge=0, description="Dimension of the embedding. Training sets it to the teacher's.")


# Keyed by the header's `method`.
CONFIGS: dict[str, type[NetworkConfig]] = {
    "moda": ModaConfig,
    "tuned": LoraConfig,
    "ramoe": RamoeConfig,
    "baseline": RamoeConfig,
    "student": StudentConfig,
}
