"""Typed settings groups, with overrides by dotted key."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reidmix.errors import InputError

Proportion = Annotated[float, Field(ge=0, le=1)]

# Setting name -> its equivalents in other toolkits, for error messages.
_SYNONYMS = {
    "rate": "lr base_lr learning_rate",
    "batch": "batch_size batchsize bs ims_per_batch",
    "people": "batch_size batchsize bs ims_per_batch p num_ids identities",
    "images_per_person": "batch_size batchsize bs ims_per_batch k num_instance num_instances",
    "size": "image_size img_size input_size resolution height width size_train",
    "epochs": "max_epoch max_epochs num_epochs",
    "drop_epochs": "milestones stepsize steps",
    "weight_decay": "wd",
    "backbone": "arch architecture name",
    "rank": "lora_rank lora_r r",
    "centre": "center center_loss center_loss_weight",
    "smoothing": "label_smoothing label_smooth",
    "triplet_margin": "margin",
    "identity": "id id_loss ce cross_entropy",
    "memory": "memory_bank",
    "look_alikes": "hard_negatives",
    "jitter": "color_jitter",
    "auto": "autoaugment auto_augment",
    "spliced": "cutmix",
    "low_resolution_first": "progressive_resize progressive_resizing",
    "freeze_norms": "freeze_bn",
}


class Settings(BaseModel):
    """Immutable and validated. Unknown keys are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def copy_with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes` applied, such as `{"schedule.rate": 1e-4}`."""
        fields, overrides = self.model_dump(), dict(flatten_settings(changes))
        current_values = dict(flatten_settings(fields))
        for key, value in overrides.items():
            if key not in current_values:
                raise InputError(f"unknown setting {key!r}; {self._format_key_suggestion(key, list(current_values))}")
            section, _, name = key.rpartition(".")
            (fields[section] if section else fields)[name] = value
        try:
            return self.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"][:2]))
            value_suffix = f" = {overrides[key]!r}" if key in overrides else ""
            raise InputError(f"{key}{value_suffix}: {first_error['msg'].removeprefix('Value error, ')}") from error

    def get_description(self, key: str) -> str:
        """Return the description of the setting `key`. A subclass that only overrides the default inherits it."""
        section, _, name = key.rpartition(".")
        classes = type(getattr(self, section) if section else self).__mro__
        fields = (cls.model_fields.get(name) for cls in classes if issubclass(cls, Settings))
        return next((field.description for field in fields if field and field.description), "")

    def _format_key_suggestion(self, key: str, valid_keys: list[str]) -> str:
        leaf_name = key.rpartition(".")[2].replace("-", "_")
        leaf_names = {setting: setting.rpartition(".")[2] for setting in valid_keys}
        candidates = [
            setting
            for setting, name in leaf_names.items()
            if leaf_name == name or leaf_name in _SYNONYMS.get(name, "").split()
        ]
        if not candidates:
            close_matches = get_close_matches(leaf_name, set(leaf_names.values()), n=1, cutoff=0.75)
            candidates = [setting for setting, name in leaf_names.items() if name in close_matches]
        if not candidates:
            return f"choose from {', '.join(sorted(valid_keys))}"
        descriptions = "".join(f"\n  {name}: {self.get_description(name)}" for name in candidates)
        return f"did you mean {' or '.join(candidates)}?{descriptions}"


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), value


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` assignments. A value is a TOML list or quoted string, or else text that pydantic coerces."""
    changes = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            changes[key] = tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", '"')) else text
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"--set {assignment}: not a valid list or string") from error
    return changes
