import numpy as np
import pytest

import reidmix
from reidmix import InputError
from reidmix.data.reading import read_dataset, read_datasets
from reidmix.data.records import list_people
from reidmix.media.images import read_image
from support import layouts


def test_market_drops_junk_and_keeps_distractors(tmp_path):
    dataset = read_dataset(layouts.write_market(tmp_path))
    (trial,) = dataset.trials
    assert dataset.name == "Market-1501"
    assert len(dataset.train) == 16
    assert len(trial.query) == 4
    assert len(trial.gallery) == 10
    assert [sample.person for sample in trial.gallery].count("") == 2
    assert list_people(dataset.samples) == list("12345678")
    assert {sample.camera for sample in trial.query} == {"1"}


@pytest.mark.parametrize(
    "write_layout",
    [
        layouts.write_market,
        layouts.write_viper,
        layouts.write_prid,
        layouts.write_grid,
        layouts.write_ilids,
        layouts.write_duke,
        layouts.write_msmt17,
        layouts.write_cuhk02,
        layouts.write_cuhk03_mat,
        layouts.write_sysu_crops,
        layouts.write_sysu_scenes,
    ],
)
def test_benchmark_is_detected_from_parent_directory(tmp_path, write_layout):
    root = write_layout(tmp_path / "download")
    assert read_dataset(tmp_path / "download") == read_dataset(root)
    assert read_dataset(root).benchmark
    assert reidmix.check(root).errors == []


def test_cuhk03_np_defaults_to_labeled_variant(tmp_path):
    root = layouts.write_cuhk03_np(tmp_path)
    assert read_dataset(root).name == "CUHK03-NP labeled"
    assert read_dataset(root / "detected").name == "CUHK03-NP detected"
    assert read_dataset(layouts.write_cuhk03_np(tmp_path / "other", ["detected"])).name == "CUHK03-NP detected"


@pytest.mark.parametrize(
    ("write_layout", "query_count", "gallery_count"),
    [
        (layouts.write_viper, 5, 5),
        (layouts.write_prid, 4, 7),
        (layouts.write_grid, 3, 8),
        (layouts.write_ilids, 4, 4),
        (layouts.write_cuhk01, 10, 10),
    ],
)
def test_small_benchmarks_have_ten_varying_splits(tmp_path, write_layout, query_count, gallery_count):
    trials = read_dataset(write_layout(tmp_path)).trials
    assert [len(trial.query) for trial in trials] == [query_count] * 10
    assert [len(trial.gallery) for trial in trials] == [gallery_count] * 10
    assert len({tuple(trial.query) for trial in trials}) > 5
    for trial in trials:
        assert set(list_people(trial.query)) <= set(list_people(trial.gallery))
        assert not set(trial.query) & set(trial.gallery)


def test_seeded_splits_are_stable(tmp_path):
    """Published scores depend on these splits."""
    trials = read_dataset(layouts.write_viper(tmp_path)).trials
    assert [sample.path.name[:3] for sample in trials[0].query] == ["000", "003", "018", "024", "027"]


def test_prid_numbers_above_200_are_different_people_in_each_camera(tmp_path):
    dataset = read_dataset(layouts.write_prid(tmp_path))
    assert len(list_people(dataset.samples)) == 8 + 2 + 3
    assert all(int(sample.person) <= 200 and sample.camera == "a" for trial in dataset.trials for sample in trial.query)


def test_grid_test_split_is_complement_of_training_partition(tmp_path):
    trials = read_dataset(layouts.write_grid(tmp_path)).trials
    assert [list_people(trial.query) for trial in trials[:2]] == [["4", "5", "6"], ["1", "5", "6"]]


def test_invalid_benchmark_error_names_the_cause(tmp_path):
    grid, market = layouts.write_grid(tmp_path), layouts.write_market(tmp_path)
    with pytest.raises(InputError, match="contains several datasets"):
        read_dataset(tmp_path)
    (grid / "features_and_partitions.mat").write_bytes(b"")
    with pytest.raises(InputError, match=r"features_and_partitions\.mat.*cannot be read"):
        read_dataset(grid)
    layouts.write_images(market, ["query/holiday.jpg"])
    with pytest.raises(InputError, match=r"holiday\.jpg: the file name does not match"):
        read_dataset(market)


def test_duplicate_dataset_names_are_disambiguated(tmp_path):
    paths = [layouts.write_images(tmp_path / site / "crops", ["1/a.png"]) for site in ("north", "south")]
    assert [dataset.name for dataset in read_datasets(paths)] == ["north/crops", "south/crops"]
    with pytest.raises(InputError, match="passed twice"):
        read_datasets([paths[0], paths[0]])


@pytest.mark.parametrize("version", [1, 2])
def test_msmt17_separates_label_ranges_and_excludes_val_from_training(tmp_path, version):
    dataset = read_dataset(layouts.write_msmt17(tmp_path, version))
    assert dataset.name == f"MSMT17 V{version}"
    assert len(dataset.train) == 8
    assert len(dataset.samples) == 24
    assert len(list_people(dataset.samples)) == 8
    assert {sample.camera for sample in dataset.trials[0].gallery} == {"2", "12"}
    assert all(sample.path.is_file() for sample in dataset.samples)


def test_cuhk03_mat_images_have_correct_orientation(tmp_path):
    root = layouts.write_cuhk03_mat(tmp_path)
    for variant, path in (("labeled", root), ("detected", root / "cuhk03_new_protocol_config_detected.mat")):
        dataset = read_dataset(path)
        (trial,) = dataset.trials
        assert dataset.name == f"CUHK03 {variant}"
        assert len(dataset.train) == 16
        assert len(trial.query) == 4
        assert len(trial.gallery) == 12
        assert trial.gallery[-1].person == "8"
        assert trial.gallery[-1].camera == "2"
        assert np.array_equal(read_image(trial.gallery[-1].path), layouts.generate_noise(f"{variant}2_004_2_07.png"))
    (root / "cuhk03_release" / "cuhk-03.mat").write_bytes(b"cut")
    assert "cuhk-03.mat" in reidmix.check(root).errors[0]


def test_cuhk02_people_are_numbered_within_a_pair_and_overlap_cuhk01(tmp_path):
    dataset = read_dataset(layouts.write_cuhk02(tmp_path))
    assert len(list_people(dataset.train)) == 10
    assert len({sample.camera for sample in dataset.train}) == 10
    assert dataset.trials == []
    assert "CUHK02's P1" in reidmix.check([dataset.path, layouts.write_cuhk01(tmp_path)]).errors[0]


def test_raw_cuhk_sysu_is_cropped_from_frames(tmp_path):
    root = layouts.write_sysu_scenes(tmp_path)
    samples, frame = read_dataset(root).train, layouts.generate_noise(root / "Image/SSM/s2.png")
    assert [sample.person for sample in samples] == list("112233")
    assert np.array_equal(read_image(samples[1].path), frame[2:11, 1:7])
    assert np.array_equal(read_image(samples[5].path), frame[2:11, 3:])


def test_custom_dataset_in_market_layout_is_not_identified_as_market(tmp_path):
    sites = [
        layouts.write_market(tmp_path / name).rename(tmp_path / f"{name}-site") for name in ("supermarket", "yard")
    ]
    result = reidmix.check(sites)
    assert [dataset["name"] for dataset in result.datasets] == ["supermarket-site", "yard-site"]
    assert result.errors == []
    assert result.datasets[0]["counts"]["gallery"]["distractors"] == 2
