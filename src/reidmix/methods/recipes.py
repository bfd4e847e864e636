"""The registry of methods, and the resolution of a recipe name or TOML file into validated settings."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from reidmix.errors import InputError, format_suggestion
from reidmix.files import StrPath
from reidmix.methods.distill import ClipDistillation, ClipStudentRecipe, Distillation, StudentRecipe
from reidmix.methods.lora import LoraMethod, LoraRecipe
from reidmix.methods.moda import AdapterSchedule, ModaMethod, ModaRecipe
from reidmix.methods.ramoe import RamoeMethod, RamoeRecipe
from reidmix.models.header import Header
from reidmix.settings import flatten_settings
from reidmix.training.config import Recipe, ResizingSchedule
from reidmix.training.stage import Method


class MethodEntry(NamedTuple):
    recipe: Recipe  # selected by --method and --recipe, which match its `method` and `base`
    method_class: type[Method[Any]]
    network: str  # a key of `model_file.NETWORKS`


METHODS = (
    MethodEntry(LoraRecipe(), LoraMethod, "tuned"),
    MethodEntry(ModaRecipe(), ModaMethod, "moda"),
    MethodEntry(RamoeRecipe(), RamoeMethod, "ramoe"),
    MethodEntry(RamoeRecipe(method="baseline"), RamoeMethod, "baseline"),
    MethodEntry(StudentRecipe(), Distillation, "student"),
    MethodEntry(ClipStudentRecipe(), ClipDistillation, "tuned"),
)
PAPER_RECIPES = {entry.recipe.method: entry.recipe for entry in METHODS if entry.recipe.base == "paper"}
DEFAULT_RECIPES = PAPER_RECIPES | {
    entry.recipe.method: entry.recipe for entry in METHODS if entry.recipe.base == "default"
}
NAMED_RECIPES = {"default": DEFAULT_RECIPES, "paper": PAPER_RECIPES}
FINE_TUNING_LR_FACTOR = 0.4  # multiplies the recipe's learning rate


def get_method_entry(method: str, base: str) -> MethodEntry:
    return next(entry for entry in METHODS if (entry.recipe.method, entry.recipe.base) == (method, base))


def parse_saved_recipe(fields: Mapping[str, Any]) -> Recipe:
    """Parse the recipe `fields` of a stored run. Missing settings take their backward-compatible class defaults."""
    return type(get_method_entry(fields["method"], fields.get("base", "paper")).recipe).model_validate(fields)


def resolve_recipe(
    recipe: StrPath,
    method: str | None,
    changes: Mapping[str, Any],
    initial_header: Header | None = None,
    saved: Recipe | None = None,
) -> Recipe:
    """Apply a TOML file, then `changes` (dotted keys), to a named recipe. A file's default `base` is `paper`.

    Fine-tuning takes the method, architecture and input size from `initial_header`. `saved` is the recipe of a run that
    an earlier release started, and replaces this release's defaults.
    """
    file_settings = {} if recipe in NAMED_RECIPES else dict(flatten_settings(_read_toml(Path(recipe))))
    changes = dict(flatten_settings(changes))
    error_prefix = f"{recipe}: " if "method" in file_settings else ""
    methods = (method or None, file_settings.pop("method", None), changes.pop("method", None))
    method_names = {str(name).lower() for name in methods if name is not None}
    if inherited_method := initial_header and _find_recipe(initial_header, method_names).method:
        method_names.add(inherited_method)
    if len(method_names) > 1:
        message = f"the method is specified as both {' and '.join(sorted(method_names))}"
        raise InputError(message + (f"; the initial model's method is {inherited_method}" if initial_header else ""))
    method = method_names.pop() if method_names else "moda"
    if method not in DEFAULT_RECIPES:
        raise InputError(f"{error_prefix}unknown method {method!r}; {format_suggestion(method, DEFAULT_RECIPES)}")
    default_base = "default" if initial_header or method not in PAPER_RECIPES else "paper"
    base_name = str(recipe if recipe in NAMED_RECIPES else file_settings.pop("base", default_base)).lower()
    if base_name not in NAMED_RECIPES:
        raise InputError(f"{recipe}: unknown base {base_name!r}; {format_suggestion(base_name, NAMED_RECIPES)}")
    if method not in NAMED_RECIPES[base_name]:
        raise InputError("neither paper uses a teacher; omit --recipe paper")

    base = (
        _build_fine_tuning_recipe(initial_header, base_name, method)
        if initial_header
        else NAMED_RECIPES[base_name][method]
    )
    if saved and (saved.method, saved.base) == (base.method, base.base):
        base = saved
    try:
        base = _apply_changes(base, file_settings)
    except InputError as error:
        raise InputError(f"{recipe}: {error}") from error
    resolved = _apply_changes(base, changes)
    is_upcycled = isinstance(resolved.schedule, AdapterSchedule) and resolved.schedule.upcycle > 0
    is_resumed = saved is not None and saved.schedule == resolved.schedule  # an earlier release started the run
    if initial_header and is_upcycled and not is_resumed:
        raise InputError("schedule.upcycle would overwrite the trained experts of the --from model; set it to 0")
    return resolved


def _find_recipe(header: Header, methods: Collection[str]) -> Recipe:
    """Return a recipe that trains the network in `header`, preferring one whose method is in `methods`."""
    recipes = [entry.recipe for entry in METHODS if entry.network == header.method]
    return next((recipe for recipe in recipes if recipe.method in methods), recipes[0])


def _build_fine_tuning_recipe(initial_header: Header, base_name: str, method: str) -> Recipe:
    base = _find_recipe(initial_header, [method])
    if base_name == "paper" and base.base != "paper":
        raise InputError("the initial model was trained with the default recipe, so --recipe paper cannot fine-tune it")
    schedule = {"rate": base.schedule.rate * FINE_TUNING_LR_FACTOR}
    if isinstance(base.schedule, ResizingSchedule):
        schedule["low_resolution_first"] = False
    if isinstance(base.schedule, AdapterSchedule):
        schedule["upcycle"] = 0  # it would overwrite trained experts
    return base.copy_with_changes(
        {"model": initial_header.config.model_dump(), "data.size": initial_header.size, "schedule": schedule}
    )


def _apply_changes(base: Recipe, changes: Mapping[str, Any]) -> Recipe:
    base_settings, paper_settings = (
        dict(flatten_settings(recipe.model_dump())) for recipe in (base, PAPER_RECIPES.get(base.method, base))
    )
    if paper_only_keys := [key for key in changes if key in paper_settings and key not in base_settings]:
        raise InputError(
            f"{paper_only_keys[0]} is a setting of the paper's recipe, not of the default; add --recipe paper"
        )
    return base.copy_with_changes(changes)


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: not a recipe file, nor one of the recipes {' and '.join(NAMED_RECIPES)}")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not valid UTF-8 TOML: {error}") from error
