import pytest

from reidmix import InputError
from reidmix.methods.recipes import resolve_recipe
from reidmix.settings import parse_changes


def test_overrides_apply_after_recipe_file(tmp_path):
    (tmp_path / "r.toml").write_bytes("\ufeff[Schedule]\r\nRate = 1e-3\r\nepochs = 7\r\n".encode())
    overrides = parse_changes(["schedule.epochs=9", "data.size=[128, 64]", "model.mixing=concat", "model.voting=False"])
    recipe = resolve_recipe(tmp_path / "r.toml", None, overrides)
    assert recipe.schedule.rate == 1e-3
    assert recipe.schedule.epochs == 9
    assert recipe.data.size == (128, 64)
    assert recipe.model.mixing == "concat"
    assert not recipe.model.voting
    assert recipe.tokens.rate == 3.5e-4


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model.botleneck=8"], "did you mean model.bottleneck"),
        (["lr=1"], r"schedule.rate or tokens.rate\?\n.*Peak learning rate"),
        (["data.batch_size=32"], r"data.people or data.images_per_person or tokens.batch\?\n.*P×K sampler"),
        (["zzz=1"], "choose from augment.auto, "),
        (["rate=1"], "did you mean schedule.rate or tokens.rate"),
        (["schedule.rate=-1"], "schedule.rate = '-1': .*greater than 0"),
        (["schedule.rate=nan"], "finite"),
        (["model.experts=false", "model.global_adapter=false"], "cannot both be off"),
        (["loss.i2tce=0", "loss.triplet=0"], "would have no loss"),
        (["method=mode"], "did you mean moda"),
        (["voting"], "KEY=VALUE"),
    ],
)
def test_invalid_setting_error_names_cause(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_recipe("paper", None, parse_changes(overrides))


def test_alternative_spelling_error_suggests_setting_with_description():
    with pytest.raises(InputError, match=r"did you mean loss.centre\?\n  loss.centre: Weight of the center loss"):
        resolve_recipe("paper", "ramoe", {"loss.center": 1})


def test_invalid_recipe_file_error_names_file(tmp_path):
    with pytest.raises(InputError, match="papr: not a recipe file"):
        resolve_recipe("papr", None, {})
    for text, expected_message in (
        ("[data\n", "not valid"),
        ('method = ""', "unknown method"),
        ("[data]\npeeple = 4\n", "unknown setting"),
    ):
        (tmp_path / "r.toml").write_text(text)
        with pytest.raises(InputError, match=rf"r\.toml: {expected_message}"):
            resolve_recipe(tmp_path / "r.toml", None, {})
