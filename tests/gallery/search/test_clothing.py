"""Search by clothing: parsing descriptions, fitting probes, and searching with them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reidmix
from reidmix import Gallery, InputError
from reidmix.gallery.search import attributes, vector_index
from reidmix.gallery.search.attributes import ClothingQuery
from reidmix.jobs.clothing_labels import read_clothing_labels
from reidmix.matching.clothing import ATTRIBUTES, COLOURS, format_description, parse_description
from reidmix.matching.probes import Probes, fit_probe_weights
from reidmix.matching.similarity import l2_normalize
from reidmix.media.tables import format_csv
from reidmix.models.header import read_header, resolve_model_path

RGB_BY_COLOUR = {"red": (200, 30, 30), "blue": (30, 50, 190), "white": (235, 235, 235), "black": (20, 20, 20)}


@pytest.mark.parametrize(
    ("text", "understood", "not_understood"),
    [
        ("red jacket, blue jeans, backpack", "red top, blue bottom, backpack", ""),
        ("RED T-Shirt and Gray shorts; no hat", "red top, grey bottom, shorts, no hat", ""),
        ("a man in a dark blue coat with white trainers", "blue top", "man dark white trainers"),
        ("black and white shirt", "black top, white top", ""),
        ("red or orange top, shorts or skirt", "red top or orange top, shorts or skirt", ""),
        ("red shorts or blue shorts", "red bottom or blue bottom, shorts", ""),
        ("no hat or bag", "no hat or bag", ""),
        ("top: red; bottom: blue", "red top, blue bottom", ""),
        ("the jacket is red and the jeans are blue", "red top, blue bottom", ""),
        ("all in black", "black top, black bottom", ""),
        ("dressed in red", "red top or red bottom", ""),
        ("red backpack", "backpack", "red"),
        ("She wasn’t wearing a woolly hat", "no hat", "woolly"),
        ("no glasses red top", "red top", "glasses no"),
        ("red shoes and blue jeans", "blue bottom", "red shoes"),
        ("red leather jacket", "red top", "leather"),
        ("short-sleeved jacket", "short sleeves", ""),
        ("black male, jacket", "long sleeves", "black male"),
        ("hat no", "hat", "no"),
    ],
)
def test_description_is_parsed_into_terms(text, understood, not_understood):
    description = parse_description(text)
    assert str(description) == understood
    assert description.unrecognized_words == not_understood.split()


@given(
    st.lists(
        st.sampled_from(
            [*COLOURS[:3], *["no", "or", "and", ",", "with", "top", "hat", "shorts", "dress", "dark", "leather", "zzz"]]
        )
    )
)
def test_parser_yields_known_attributes_and_reports_unknown_words(words):
    description = parse_description(" ".join(words[:50]))
    assert {name for term in description.terms for name in term.attributes} <= set(ATTRIBUTES)
    assert ("zzz" in description.unrecognized_words) == ("zzz" in words[:50])


def test_attribute_names_round_trip_and_low_probabilities_are_omitted():
    assert [str(parse_description(name)) for name in ATTRIBUTES] == list(ATTRIBUTES)
    probabilities = {"red top": 0.9, "blue bottom": 0.7, "shorts": 0.8, "backpack": 0.9, "hat": 0.5}
    assert format_description(probabilities) == "red top, blue shorts, backpack"
    assert format_description({"red top": 0.3}) == ""


def test_fitting_ignores_nan_labels_and_transfer_follows_a_rotation():
    rng = np.random.default_rng(0)
    vectors = l2_normalize(rng.normal(size=(600, 12)).astype(np.float32))
    labels = (vectors[:, :2] > 0).astype(np.float32)
    labels[vectors[:, 2] > 0, 1] = np.nan
    probes = Probes.from_matrix(["hat", "bag"], fit_probe_weights(vectors, labels), [])
    assert ((probes.compute_logits(vectors) > 0) == (vectors[:, :2] > 0)).mean() > 0.95
    rotated = vectors @ np.linalg.qr(rng.normal(size=(12, 12)))[0].astype(np.float32)
    transferred = probes.transfer_to_model(vectors[:100], rotated[:100])
    np.testing.assert_allclose(transferred.compute_logits(rotated), probes.compute_logits(vectors), atol=0.1)


def write_labelled_crops(directory, copy_count, seed):
    """Write two-colour crops named TOP-BOTTOM-NUMBER.png, and return the path of the CSV file with their labels."""
    rng, rows = np.random.default_rng(seed), []
    directory.mkdir()
    for top, bottom, number in ((t, b, n) for t in RGB_BY_COLOUR for b in RGB_BY_COLOUR for n in range(copy_count)):
        pixels = np.repeat([RGB_BY_COLOUR[top], RGB_BY_COLOUR[bottom]], 32, 0)[:, None] + rng.normal(0, 9, (64, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path := directory / f"{top}-{bottom}-{number}.png")
        rows.append((path, f"{top} shirt, {bottom} trousers"))
    directory.with_suffix(".csv").write_text(format_csv(["path", "wearing"], rows))
    return directory.with_suffix(".csv")


@pytest.fixture(scope="module")
def clothing_directory(tmp_path_factory, fitted):
    root = tmp_path_factory.mktemp("clothing_directory")
    labels, validation_labels = (
        write_labelled_crops(root / "labelled", 6, 0),
        write_labelled_crops(root / "site", 10, 1),
    )
    scores = reidmix.fit_probes(labels, root / "model.safetensors", fitted, validate=validation_labels).scores[
        str(validation_labels)
    ]
    assert scores.colour_pair_count == 16
    assert scores.colour_pair_map > 90
    with Gallery(root / "gallery") as gallery:
        for camera in RGB_BY_COLOUR:
            gallery.index(sorted(root.glob(f"site/*-{camera}-*")), model=root / "model.safetensors", camera=camera)
    return root


def collect_outfits(result):
    return {match.path.rpartition("/")[2].rpartition("-")[0] for match in result.matches}


@pytest.mark.parametrize("is_exact", [True, False])
def test_description_finds_its_outfit_with_negations_and_filters(clothing_directory, is_exact, monkeypatch):
    if not is_exact:  # a search for 10 matches then shortlists 40 of the 160 rows
        monkeypatch.setattr(vector_index, "MAX_EXACT_ROWS", 0)
        for module in (vector_index, attributes):
            monkeypatch.setattr(module, "SHORTLIST_SIZE", 40)
    with Gallery(clothing_directory / "gallery") as gallery:
        assert collect_outfits(gallery.search(wearing="red coat, blue jeans")[0]) == {"red-blue"}
        assert collect_outfits(gallery.search(wearing="red coat", cameras="white")[0]) == {"red-white"}
        assert collect_outfits(gallery.search(wearing="red coat", cameras=["white", "red", "blue"], top=10)[0]) <= {
            "red-white",
            "red-red",
            "red-blue",
        }
        assert "red-blue" not in collect_outfits(gallery.search(wearing="red top, not blue jeans", top=30)[0])
        assert collect_outfits(gallery.search(wearing="red or white top, black jeans", top=20)[0]) == {
            "red-black",
            "white-black",
        }


def test_description_reorders_photo_matches(clothing_directory):
    with Gallery(clothing_directory / "gallery") as gallery:
        photos = [clothing_directory / "labelled/red-blue-0.png"]
        plain, combined = (gallery.search(photos, top=160, wearing=text)[0].matches for text in (None, "black jeans"))
    assert {match.id: match.probability for match in combined} == pytest.approx(
        {match.id: match.probability for match in plain}, abs=1e-4
    )
    mean_ranks = [
        np.mean([n for n, match in enumerate(matches) if match.camera == "black"]) for matches in (plain, combined)
    ]
    assert mean_ranks[1] < mean_ranks[0] - 10


def test_search_command_reports_parsed_terms_and_people_have_descriptions(
    clothing_directory, command, open_page, tmp_path
):
    arguments = ("search", clothing_directory / "gallery", "--wearing")
    status, stdout, stderr = command(*arguments, "Red coat, <b>monocle, hat", "--json", "--report", tmp_path / "a.html")
    (result,) = json.loads(stdout)["results"]
    assert status == 0
    assert result["understood"] == ["red top"]
    assert result["matches"][0]["similarity"] is None
    assert "monocle" in stderr
    assert "hat (the model has no probe for it)" in result["not_understood"]
    assert "monocle" in open_page(tmp_path / "a.html").inner_text("body")
    assert "red top, blue" in command(*arguments, "red top, blue jeans")[1]
    assert "not understood: woman" in command(*arguments, "a woman")[0]
    assert "a description fits many people" in command(*arguments, "red top", "--clips", tmp_path / "clips")[0]
    shutil.copytree(clothing_directory / "gallery", tmp_path / "g")
    assert all(" top" in person.wearing for person in Gallery(tmp_path / "g").people() if len(person.tracks) == 1)


def test_alternative_without_a_probe_is_reported():
    description = ClothingQuery.parse(
        "orange or red jeans", Probes.from_matrix(["red bottom"], np.ones((1, 3), np.float32), [])
    ).description
    assert str(description) == "red bottom"
    assert description.unrecognized_words == ["orange bottom (the model has no probe for it)"]


def test_rebuild_adds_probes_without_embedding_again(clothing_directory, fitted, tmp_path, monkeypatch):
    with Gallery(tmp_path / "g") as gallery:
        gallery.index(clothing_directory / "site", model=fitted)
        with pytest.raises(InputError, match="has no probes"):
            gallery.search(wearing="red top")
        monkeypatch.delattr(reidmix.Encoder, "embed")
        gallery.rebuild(clothing_directory / "model.safetensors")
        assert collect_outfits(gallery.search(wearing="white top, red jeans")[0]) == {"white-red"}


@pytest.mark.parametrize("role", ["start_from", "teacher"])
def test_probes_are_inherited_by_fine_tuning_and_distillation(
    role, clothing_directory, crowd, tiny_student_settings, tmp_path
):
    settings = tiny_student_settings if role == "teacher" else {"data.people": 4}
    sources = [clothing_directory / "labelled" if role == "teacher" else crowd]
    model = reidmix.train(
        sources, tmp_path / "run", steps=40, settings=settings, **{role: clothing_directory / "model.safetensors"}
    )
    with Gallery(tmp_path / "g") as gallery:
        gallery.index(clothing_directory / "site", model=model)
        assert {outfit.partition("-")[0] for outfit in collect_outfits(gallery.search(wearing="red top")[0])} == {"red"}


def test_copy_of_a_bundled_model_has_its_probes(tmp_path):
    copy = shutil.copy(resolve_model_path("fast"), tmp_path / "model-0123.safetensors")
    assert read_header(copy).probes.matrix.shape == (len(ATTRIBUTES) - 1, 769)


def test_unspecified_labels_are_nan_and_invalid_rows_are_rejected(clothing_directory, fitted, tmp_path):
    (file := tmp_path / "a.csv").write_text("Path;Wearing\na.png;red top, bag\n")
    row = dict(zip(ATTRIBUTES, read_clothing_labels([file])[1][0], strict=True))
    np.testing.assert_equal([row[name] for name in ("red top", "blue top", "blue bottom", "hat")], [1, 0, np.nan, 0])
    file.write_text("path,wearing\na.png,red toga\n")
    with pytest.raises(InputError, match=r"a\.csv, line 2: not understood: red, toga"):
        read_clothing_labels([file])
    with pytest.raises(InputError, match="also among the labels"):
        reidmix.fit_probes(
            clothing_directory / "site.csv", tmp_path / "m", fitted, validate=clothing_directory / "site.csv"
        )
