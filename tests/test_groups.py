"""A group's images, and the copies of an image, stay on one side of the split."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from test_data import PIXELS, encoded, load, write
from test_layouts import names_in
from test_sources import passed

from raynas import RaynasError
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION


def sides(dataset, keys):
    """Return the splits in which each key's images are used."""
    found = defaultdict(set)
    for key, split in zip(keys, dataset.splits, strict=True):
        found[key] |= {split} - {DUPLICATE}
    return found


def photo(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((96, 72), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"{'ab'[i % 2]}/patient{i % 20}/{i}.png",
        lambda i: f"{'ab'[i % 2]}/patient{i // 6}/{i}.png",
        lambda i: f"{'ab'[i % 2]}/patient{i % 6}/visit{i % 4}/{i}.png",
        lambda i: f"{'ab'[i % 2]}/scans/patient{i % 12}/{i}.png",
    ],
)
def test_a_subfolder_stays_in_one_split(tmp_path, name, seed):
    dataset = load(write(tmp_path, {name(i): PIXELS[i] for i in range(60)}), seed)
    patients = [name.split("patient")[1].split("/")[0] for name in dataset.names()]
    assert all(len(splits) == 1 for splits in sides(dataset, patients).values())
    for split in (TRAIN, VALIDATION, TEST):
        assert set(dataset.split(split).labels) == {0, 1}
    assert f"{len(set(patients))} groups from the classes' subfolders" in dataset.describe()


def test_a_class_with_one_subfolder_is_split_as_without_it(tmp_path):
    nested = write(tmp_path / "n", {f"{i % 2}/images/{i}.png": PIXELS[i] for i in range(40)})
    plain = write(tmp_path / "p", {f"{i % 2}/{i}.png": PIXELS[i] for i in range(40)})
    assert load(nested).fingerprint() == load(plain).fingerprint()


def test_too_few_groups_are_refused_with_the_way_out(tmp_path):
    write(tmp_path, {f"{i % 2}/breed{i % 4}/{i}.png": PIXELS[i] for i in range(40)})
    with pytest.raises(RaynasError, match=r"4 groups .* too few .*data\.groups=false"):
        load(tmp_path)
    assert np.bincount(load(tmp_path, groups=False).splits).tolist() == [28, 6, 6]


def test_a_group_in_the_source_s_test_split_is_not_trained_on(tmp_path):
    files = {f"train/{i % 2}/p{i % 10}/{i}.png": PIXELS[i] for i in range(50)}
    held = {f"test/{i % 2}/p{i % 2}/{i}.png": PIXELS[i] for i in range(50, 60)}
    dataset = load(write(tmp_path, files | held))
    assert names_in(dataset, TEST) == set(held)
    assert names_in(dataset, DUPLICATE) == {n for n in files if "/p0/" in n or "/p1/" in n}
    assert "images of held-out groups left out: 10" in dataset.describe()


@pytest.mark.parametrize(
    ("column", "given"), [("Patient ID", None), ("group", None), ("site", "site")]
)
def test_a_group_column_spans_classes(tmp_path, column, given):
    rows = {"image": list(map(encoded, PIXELS)), "label": np.arange(60) % 2}
    table = pa.table(rows | {column: np.arange(60) // 3})
    pq.write_table(table, tmp_path / "t.parquet")
    for dataset in (
        load(tmp_path, group_column=given),
        passed(table.to_pylist(), group_column=given),
    ):
        assert all(len(splits) == 1 for splits in sides(dataset, np.arange(60) // 3).values())
        assert np.bincount(dataset.splits) == pytest.approx([42, 9, 9], abs=3)
    with pytest.raises(RaynasError, match="no column 'ward'"):
        load(tmp_path, group_column="ward")


@pytest.mark.parametrize("stream", [False, True])
def test_resized_and_re_encoded_copies_stay_together(tmp_path, stream):
    files = {}
    for i in range(40):
        files[f"{i % 2}/{i}_whole.png"] = encoded(photo(i))
        files[f"{i % 2}/{i}_small.png"] = encoded(photo(i).resize((48, 36)))
        files[f"{i % 2}/{i}_lossy.jpg"] = encoded(photo(i), "JPEG", quality=60)
    dataset = load(write(tmp_path, files), stream=stream)
    originals = [name.split("_")[0] for name in dataset.names()]
    assert all(len(splits) == 1 for splits in sides(dataset, originals).values())
    assert np.bincount(dataset.splits).tolist() == [84, 18, 18]
    assert "40 sets of resized or re-encoded copies" in dataset.describe()


def test_a_copy_of_a_test_image_is_not_trained_on(tmp_path):
    files = {f"{'test' if i < 6 else 'train'}/{i % 2}/{i}.png": photo(i) for i in range(40)}
    files["train/0/copy.jpg"] = encoded(photo(0).resize((60, 45)), "JPEG")
    assert names_in(load(write(tmp_path, files)), DUPLICATE) == {"train/0/copy.jpg"}


def test_a_class_of_another_s_copies_is_refused(tmp_path):
    files = {f"animal/{i}.png": photo(i) for i in range(20)}
    write(tmp_path, files | {f"pet/{i}.jpg": encoded(photo(i), "JPEG") for i in range(20)})
    with pytest.raises(RaynasError, match=r"conflicting label: animal/0\.png .* pet/0\.jpg"):
        load(tmp_path)
    assert "different labels: animal/0.png" in load(tmp_path, conflicts=1).describe()


def test_images_that_are_all_alike_are_not_chained():
    rng, scene = np.random.default_rng(0), np.asarray(photo(0).resize((32, 32)), float)
    noisy = (scene + rng.normal(0, 3, (600, 32, 32, 3))).clip(0, 255).astype(np.uint8)
    data = noisy, np.arange(600) % 2
    assert passed(data).fingerprint() == passed(data, copies=False).fingerprint()


def test_data_without_groups_or_copies_keeps_its_splits(digits):
    assert (
        digits.fingerprint() == "c1d7c7d3b5a0c554ce6c777a1f88f5c1966735aa50026d578072461966ecb25d"
    )
