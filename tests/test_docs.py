"""The documentation's links and settings page. `PYTHONPATH=tests python tests/test_docs.py` regenerates it."""

import json
import re

import pytest

import reidmix
from reidmix.methods.recipes import get_method_entry, resolve_recipe
from reidmix.settings import flatten_settings
from support.doc_files import DOC_FILES, REPOSITORY_ROOT

TITLES = {
    ("moda", "default"): "The default recipe",
    ("moda", "paper"): "MoDA",
    ("ramoe", "paper"): "RaMoE and its baseline",
    ("student", "default"): "A CNN student",
    ("clip-student", "default"): "A CLIP student",
}
INTRODUCTION = """# Settings

Change these in a TOML recipe or with `--set KEY=VALUE` ([training](training.md)). The papers' values
are those of `--recipe paper`. A student's apply with `--teacher`. MoDA's stage 1 has the settings `tokens.*`.
"""


def render_settings_page():
    recipes = {title: get_method_entry(*names).recipe for names, title in TITLES.items()}
    rows = {}  # (key, meaning) -> each recipe's value
    for title, recipe in recipes.items():
        for key, value in flatten_settings(recipe.model_dump(exclude={"method", "base"})):
            if type(value) in (int, float):
                formatted_value = str(value) if isinstance(value, int) else f"{value:.3g}"
            else:
                formatted_value = f"`{json.dumps(value)}`".replace('"', "").replace("``", "")
            rows.setdefault((key, recipe.get_description(key)), {})[title] = formatted_value
    shared_rows = [
        f"| `{key}` | {' | '.join(value_by_recipe.get(title, '') for title in recipes)} | {description} |"
        for (key, description), value_by_recipe in sorted(rows.items())
        if len(value_by_recipe) > 1
    ]
    lines = [
        INTRODUCTION,
        "## Shared settings\n",
        f"| Setting | {' | '.join(recipes)} | Meaning |",
        "|---" * (len(recipes) + 2) + "|",
        *shared_rows,
    ]
    for title in recipes:
        if specific_rows := [
            f"| `{key}` | {value_by_recipe[title]} | {description} |"
            for (key, description), value_by_recipe in rows.items()
            if [*value_by_recipe] == [title]
        ]:
            lines += [f"\n## {title}\n", "| Setting | Value | Meaning |", "|---|---|---|", *specific_rows]
    assert all(description for _, description in rows)
    return "\n".join(lines) + "\n"


def test_settings_page_matches_recipes():
    assert (REPOSITORY_ROOT / "docs/settings.md").read_text("utf-8") == render_settings_page()


def test_python_page_lists_all_public_names():
    assert [
        name for name in reidmix.__all__ if f"`{name}" not in (REPOSITORY_ROOT / "docs/python.md").read_text("utf-8")
    ] == []


def test_example_recipe_resolves(tmp_path):
    (tmp_path / "r.toml").write_text(
        re.search(r"```toml\n(.*?)```", (REPOSITORY_ROOT / "docs/training.md").read_text("utf-8"), re.S)[1]
    )
    recipe = resolve_recipe(tmp_path / "r.toml", None, {})
    assert (recipe.method, recipe.data.size) == ("ramoe", (192, 96))


@pytest.mark.parametrize("page", DOC_FILES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text("utf-8"))
    ):
        linked_file = page.parent / target if target else page
        assert linked_file.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    (REPOSITORY_ROOT / "docs/settings.md").write_text(render_settings_page(), "utf-8")
