import shutil
from itertools import product

import pytest
from PIL import Image

import reidmix
from reidmix import InputError
from reidmix.data.reading import read_dataset
from reidmix.media.listing import expand_image_paths
from support.layouts import write_images

CANONICAL_CSV = "path,person,camera\nimg/a.png,1,x\nimg/b.png,1,y\nimg/c.png,2,x\n"


def list_labels(samples):
    return [(sample.path.name, sample.person, sample.camera) for sample in samples]


def write_and_read_manifest(directory, text):
    path = directory / "site.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(path)


def test_reads_person_directories_with_and_without_cameras(tmp_path):
    flat_directory = write_images(tmp_path / "flat", ["é 2/b.PNG", "1/a.JPG"])
    for ignored_name in ("1/Thumbs.db", "1/._a.JPG", ".DS_Store", "notes.txt"):
        (flat_directory / ignored_name).write_bytes(b"x")
    assert list_labels(read_dataset(flat_directory).samples) == [("a.JPG", "1", ""), ("b.PNG", "é 2", "")]
    nested_dataset = read_dataset(write_images(tmp_path / "deep", ["1/door/a.png", "1/hall/b.png"]))
    assert list_labels(nested_dataset.trials[0].query) == [("a.png", "1", "door"), ("b.png", "1", "hall")]


def test_rejects_manifest_above_size_limit(tmp_path):
    with (tmp_path / "site.csv").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(InputError, match=r"site\.csv: larger than the limit"):
        read_dataset(tmp_path / "site.csv")


def test_split_directories_are_not_person_labels(tmp_path):
    dataset = read_dataset(write_images(tmp_path, ["Train/1/a.png", "query/2/b.png", "gallery/2/c.png"]))
    assert list_labels(dataset.train) == [("a.png", "1", "")]
    assert list_labels(dataset.trials[0].gallery) == [("c.png", "2", "")]


def test_symlink_cycle_is_not_followed(tmp_path):
    write_images(tmp_path, ["1/a.png"])
    (tmp_path / "1" / "again").symlink_to(tmp_path)
    assert len(read_dataset(tmp_path).samples) == 1


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["a.png"], "directory depth 0"),
        (["1/a.png", "1/b.png", "2/x/c.png"], r"c\.png: is at depth 2 below"),
        (["cam1/1/a.png", "cam2/1/a.png"], "look like cameras"),
        (["train/1/a.png", "extra/1/a.png"], "split directories are mixed with extra"),
        (["query/1/a.png"], "needs a gallery"),
    ],
)
def test_rejects_ambiguous_directory_layouts(tmp_path, names, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_dataset(write_images(tmp_path, names))


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n").replace("/", "\\"),
        CANONICAL_CSV.replace("path,person,camera", "Path,PERSON,Camera").replace(",y", ",Y"),
        "Crops, May\n\n" + CANONICAL_CSV.replace("\nimg/b", "\n,,\n\nimg/b"),
        "camera,note,person,path,split\nx,,2,img/c.png,\ny,hat,1,./img/b.png,\nx,,1,img/a.png,\n",
        CANONICAL_CSV + CANONICAL_CSV,
    ],
)
def test_csv_dialects_parse_like_canonical_csv(tmp_path, text):
    expected = write_and_read_manifest(tmp_path, CANONICAL_CSV)
    assert list_labels(expected.samples) == [("a.png", "1", "x"), ("b.png", "1", "y"), ("c.png", "2", "x")]
    assert write_and_read_manifest(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("file,id\na.png,1\n", "no header row"),
        ("path,person\n", "no rows"),
        (CANONICAL_CSV + "img/d.png,,x\n", "line 5: person is empty"),
        (CANONICAL_CSV + "img/d.png,3,\n", "line 5: camera is empty"),
        (CANONICAL_CSV + "img/a.png,2,x\n", "line 5: img/a.png is listed earlier"),
        (CANONICAL_CSV + "img/d,1.png,3,x\n", "line 5: more cells"),
        (CANONICAL_CSV + "img/d.png,-1,x\n", "unlabelled"),
        ("path,person\na.png,P1\nb.png,p1\n", "one person"),
        ("path,person\na.png,P1\nb.png,P1\u200b\n", "one person"),
        (CANONICAL_CSV + "img/d.png,001,x\n", "'001' and '1' may be one person"),
        ("path,person,camera\na.png,1,2\nb.png,1,2.0\n", "one camera"),
        ("path,person,split\na.png,1,trian\n", "did you mean train"),
        (CANONICAL_CSV.replace("camera", "cam_id"), "name it camera"),
        (CANONICAL_CSV.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_rejects_invalid_csv_with_cause(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=rf"site\.csv.*{expected_message}"):
        write_and_read_manifest(tmp_path, text)


def test_validation_uses_val_split_instead_of_test_split(tmp_path):
    dataset = write_and_read_manifest(tmp_path, "path,person,split\na.png,1,train\nb.png,2,val\nc.png,3,test\n")
    assert list_labels(dataset.test_samples) == [("c.png", "3", "")]
    assert list_labels(dataset.to_validation_dataset().test_samples) == [("b.png", "2", "")]


@pytest.mark.parametrize(
    "layout", ["{split}/{person}/{name}", "{split}/{name}", "{split}/cam{camera}/{name}", "bounding/{market}/{name}"]
)
def test_parses_market_filenames_in_any_layout(tmp_path, layout):
    split_names = [("query", "query"), ("gallery", "bounding_box_test")]
    for (split, market), person, camera in product(split_names, (5, 6), (1, 2)):
        name = f"000{person}_c{camera}s1_00000{len(split)}_00.png"
        path = tmp_path / layout.format(split=split, market=market, person=person, camera=camera, name=name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 16)).save(path)
    (trial,) = read_dataset(tmp_path).trials
    assert sorted((sample.person, sample.camera) for sample in trial.query) == [
        ("5", "1"),
        ("5", "2"),
        ("6", "1"),
        ("6", "2"),
    ]


def test_benchmark_directory_name_does_not_imply_seen_in_training(sites, tmp_path):
    for index, image in enumerate(expand_image_paths([sites[3]])):
        directory = tmp_path / "duke-street market1501" / ("query" if index % 2 else "bounding_box_test")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, directory / f"{1 + index // 4:04d}_c{index % 4}s1_{index:06d}_00.jpg")
    assert not reidmix.evaluate(directory.parent, "fast").targets[0].seen_in_training


def test_index_accepts_unlabelled_csv_and_logs_ignored_files(fitted, sites, tmp_path, caplog):
    for name, image in zip("abc", expand_image_paths([sites[3]]), strict=False):
        shutil.copy(image, tmp_path / f"{name}.jpg")
    (tmp_path / "list.csv").write_text("Path;Camera;Time\na.jpg;door;2026-03-01 23:30-05:00\nb.jpg;;\n")
    (gallery := reidmix.Gallery(tmp_path / ".gallery")).index(tmp_path / "list.csv", model=fitted)
    matches = gallery.search(tmp_path / "a.jpg")[0].matches
    assert [(match.camera, match.when) for match in matches] == [("door", "2026-03-01 23:30:00 -05:00"), (None, "")]
    assert gallery.index(tmp_path).added == 1
    assert "did not use 1 of its files, which are not images or videos: list.csv" in caplog.text
