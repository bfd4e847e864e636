"""Miniature datasets of coloured noise, in the layouts of the public benchmarks."""

import zlib

import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat


def generate_noise(seed_name, size=(16, 8)):
    return np.random.default_rng(zlib.crc32(str(seed_name).encode())).integers(0, 256, (*size, 3), dtype=np.uint8)


def write_images(root, names):
    """Write a unique noise image to each relative path in `names`, and return `root`."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_noise(path)).save(path)
    return root


def write_market_layout(root, format_name):
    """Write people 1-4 as the training split and 5-8 as the test split, with two cameras."""
    names = [
        f"bounding_box_train/{format_name(person, camera, index)}"
        for person in range(1, 5)
        for camera in (1, 2)
        for index in (1, 2)
    ]
    names += [f"query/{format_name(person, 1, 1)}" for person in range(5, 9)]
    names += [f"bounding_box_test/{format_name(person, camera, 2)}" for person in range(5, 9) for camera in (1, 2)]
    return write_images(root, names)


def write_market(parent):
    root = write_market_layout(
        parent / "Market-1501-v15.09.15", lambda person, camera, index: f"{person:04d}_c{camera}s1_{index:06d}_00.jpg"
    )
    extra_names = ["-1_c1s1_000401_03.jpg", "0000_c1s1_000151_01.jpg", "0000_c2s1_000151_01.jpg.jpg"]
    write_images(root, [f"bounding_box_test/{name}" for name in extra_names] + ["gt_bbox/0001_c1s1_001051_00.jpg"])
    (root / "query" / "Thumbs.db").write_bytes(b"not an image")
    return root


def write_cuhk03_np(parent, variants=("detected", "labeled")):
    for variant in variants:
        write_market_layout(
            parent / "cuhk03-np" / variant, lambda person, camera, index: f"{person:04d}_c{camera}_{index}.png"
        )
    return parent / "cuhk03-np"


def write_cuhk01(parent):
    return write_images(
        parent / "cuhk01", [f"campus/{person:04d}{index:03d}.png" for person in range(1, 10) for index in range(1, 5)]
    )


def write_viper(parent):
    names = [
        f"cam_{camera}/{3 * person:03d}_{angle}.bmp"
        for person in range(10)
        for camera, angle in (("a", 45), ("b", 180))
    ]
    return write_images(parent / "VIPeR", names)


def write_prid(parent):
    numbers = {"a": [*range(1, 9), 201, 202], "b": [*range(1, 9), 201, 202, 203]}
    names = [f"single_shot/cam_{camera}/person_{person:04d}.png" for camera in "ab" for person in numbers[camera]]
    return write_images(parent / "prid_2011", names)


def write_grid(parent):
    """Write GRID. Split s trains on people s+1 .. s+3, modulo 6."""
    names = [
        f"{side}/{person:04d}_{camera}_100_1_2_3_4.jpeg"
        for person in range(1, 7)
        for side, camera in (("probe", 1), ("gallery", 2))
    ]
    root = write_images(
        parent / "underground_reid", names + [f"gallery/0000_3_{index}_1_2_3_4.jpeg" for index in range(5)]
    )
    cells = np.empty((1, 10), dtype=object)
    for split in range(10):
        cells[0, split] = {"x": [[0]], "y": [[0]], "z": [[(split + offset) % 6 + 1 for offset in range(3)]]}
    savemat(root / "features_and_partitions.mat", {"trainIdxAll": cells})
    return root


def write_ilids(parent):
    names = [f"Persons/{person:04d}{index:03d}.jpg" for person in range(1, 8) for index in range(1, 4)]
    return write_images(parent / "i-LIDS_Pedestrian", names)


def write_duke(parent):
    return write_market_layout(
        parent / "DukeMTMC-reID", lambda person, camera, index: f"{person:04d}_c{camera}_f{index:07d}.jpg"
    )


def write_msmt17(parent, version=1):
    """Write MSMT17. Training and test labels both range from 0 to 3."""
    root = parent / f"MSMT17_V{version}"
    for split, cameras in {"train": (1, 12), "val": (3,), "query": (1,), "gallery": (2, 12)}.items():
        side = "train" if split in ("train", "val") else "test"
        names = {
            f"{person:04d}/{person:04d}_{camera:03d}_{camera:02d}_0303morning_0015_0.jpg": person
            for person in range(4)
            for camera in cameras
        }
        write_images(root / (side if version == 1 else f"mask_{side}_v2"), names)
        (root / f"list_{split}.txt").write_text("".join(f"{name} {label}\n" for name, label in names.items()))
    return root


def write_cuhk02(parent):
    names = [
        f"Dataset/P{pair}/cam{camera}/{person:03d}_{camera:05d}.png"
        for pair in range(1, 6)
        for camera in (1, 2)
        for person in (1, 2)
    ]
    return write_images(parent / "cuhk02", names)


def write_cuhk03_mat(parent):
    """Write two camera pairs of four people in MATLAB 7.3 format. Each view fills two of its five slots."""
    root = parent / "cuhk03"
    (root / "cuhk03_release").mkdir(parents=True)
    cells = [
        (pair, person, (slot + 4) // 5, slot) for pair in (1, 2) for person in range(1, 5) for slot in (1, 2, 6, 7)
    ]
    names = ["{}_{:03d}_{}_{:02d}.png".format(*cell) for cell in cells]
    labels = np.array([4 * (pair - 1) + person for pair, person, _, _ in cells])
    slots, rows = np.array([cell[3] for cell in cells]), np.arange(1, len(cells) + 1)
    with h5py.File(root / "cuhk03_release" / "cuhk-03.mat", "w", userblock_size=512) as file:
        empty = file.create_dataset("#refs#/empty", data=np.zeros(2, np.uint64)).ref
        for variant in ("labeled", "detected"):
            tables = np.full((2, 10, 4), empty, h5py.ref_dtype)
            for (pair, person, _, slot), name in zip(cells, names, strict=True):
                image = file.create_dataset(f"#refs#/{variant}{name}", data=generate_noise(variant + name).T)
                tables[pair - 1, slot - 1, person - 1] = image.ref
            pairs = [
                file.create_dataset(f"#refs#/{variant}{index}", data=table).ref for index, table in enumerate(tables)
            ]
            file.create_dataset(variant, data=np.array([pairs], h5py.ref_dtype))
            split = {"filelist": np.array(names, object), "labels": labels, "camId": [cell[2] for cell in cells]}
            split |= {"train_idx": rows[labels % 2 == 1], "query_idx": rows[(labels % 2 == 0) & (slots == 1)]}
            split |= {"gallery_idx": rows[(labels % 2 == 0) & (slots > 1)]}
            savemat(root / f"cuhk03_new_protocol_config_{variant}.mat", split, oned_as="column")
    return root


def write_sysu_crops(parent):
    return write_images(
        parent / "cuhksysu",
        [f"cropped_images/p{person}_s{person}{index}_1.jpg" for person in range(1, 5) for index in (1, 2)],
    )


def write_sysu_scenes(parent):
    """Write two 8×16 frames. Person p is at x = p in both; person 3's box exceeds the right edge."""
    root = write_images(parent / "CUHK-SYSU", ["Image/SSM/s1.png", "Image/SSM/s2.png"])
    people = np.empty((3, 1), [("idname", object), ("nAppear", object), ("scene", object)])
    for person in (1, 2, 3):
        scenes = [(f"s{index}.png", np.array([person, 2, 6, 9], np.uint8), index - 1) for index in (1, 2)]
        people[person - 1, 0] = (
            f"p{person}",
            2,
            np.array(scenes, [("imname", object), ("idlocate", object), ("ishard", object)]),
        )
    (root / "annotation").mkdir()
    savemat(root / "annotation" / "Person.mat", {"Person": people})
    return root
