import shutil

import pytest

import reidmix
from reidmix import InputError
from reidmix.data import records
from support import layouts
from support.layouts import write_images

VALID_IMAGE_NAMES = [f"{person}/{camera}/a.png" for person in "123" for camera in "xy"]


def test_check_counts_each_split(tmp_path):
    result = reidmix.check(layouts.write_market(tmp_path))
    assert result.errors == []
    assert result.warnings == []
    assert result.datasets[0]["counts"]["gallery"] == {"images": 10, "people": 4, "cameras": 2, "distractors": 2}


@pytest.mark.parametrize(
    ("names", "severity", "expected_message"),
    [
        (["1/a.png", "2/a.png"], "errors", "every person has one image"),
        (["1/a.png", "1/b.png"], "errors", "one person only"),
        ([*VALID_IMAGE_NAMES, "4/x/a.png"], "warnings", "excludes people with one image: 4"),
        (
            [f"{person}/x/{image_name}.png" for person in "12" for image_name in "ab"],
            "warnings",
            "without the same-camera rule",
        ),
        ([f"{split}/{name}" for split in ("train", "test") for name in VALID_IMAGE_NAMES], "errors", "share 3 people"),
    ],
)
def test_check_reports_errors_and_warnings(tmp_path, names, severity, expected_message):
    assert expected_message in "\n".join(getattr(reidmix.check(write_images(tmp_path, names)), severity))


def test_check_reports_unreadable_and_duplicate_images(tmp_path):
    write_images(tmp_path, VALID_IMAGE_NAMES)
    (tmp_path / "1/x/a.png").write_bytes(b"<html>")
    shutil.copy(tmp_path / "2/x/a.png", tmp_path / "2/y/b.png")
    result = reidmix.check(tmp_path)
    assert result.errors == [f"{tmp_path / '1/x/a.png'}: not an image in a known format"]
    assert "2 images are duplicates" in result.warnings[0]


class TestTrainingValidation:
    @pytest.fixture
    def assert_training_rejected(self, tiny, tmp_path):
        def assert_rejected(expected_message, sources, **options):
            with pytest.raises(InputError, match=expected_message):
                reidmix.train(sources, tmp_path / "run", recipe="paper", settings=tiny, steps=2, **options)
            assert not (tmp_path / "run").exists()

        return assert_rejected

    def test_rejects_one_image_per_person(self, assert_training_rejected, tmp_path):
        assert_training_rejected("every person has one image", write_images(tmp_path / "site", ["1/a.png", "2/a.png"]))

    def test_rejects_unreadable_image(self, assert_training_rejected, tmp_path):
        site = write_images(tmp_path / "site", VALID_IMAGE_NAMES)
        (site / "3/y/a.png").write_bytes((site / "3/y/a.png").read_bytes()[:60])
        assert_training_rejected(r"3/y/a\.png: unreadable", site)

    def test_rejects_renamed_training_image_in_validation(self, assert_training_rejected, sites, tmp_path):
        site = write_images(tmp_path / "site", VALID_IMAGE_NAMES)
        shutil.copy(next(sites[0].rglob("*.jpg")), site / "1/x/other.jpg")
        assert_training_rejected(r"1 images .*other\.jpg.* are also in", sites[:1], validate=site)

    def test_rejects_training_people_in_validation(self, assert_training_rejected, tmp_path):
        write_images(tmp_path, [f"crops/{person}{image_name}.png" for person in "xy" for image_name in range(4)])
        for name, numbers in (("first", (0, 1)), ("second", (2, 3))):
            rows = "".join(f"crops/{person}{image_name}.png,{person}\n" for person in "xy" for image_name in numbers)
            (tmp_path / f"{name}.csv").write_text(f"path,person\n{rows}")
        assert_training_rejected(
            r"2 people \(x, y\) are also in", tmp_path / "first.csv", validate=tmp_path / "second.csv"
        )

    def test_rejects_two_variants_of_one_benchmark(self, assert_training_rejected, tmp_path, monkeypatch):
        monkeypatch.setitem(records._PUBLISHED_PERSON_COUNTS, "CUHK03", range(99))
        root = layouts.write_cuhk03_np(tmp_path)
        assert_training_rejected("4 people", [root / "labeled", root / "detected"])
