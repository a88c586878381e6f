"""Numbers and tags are read as targets, and labels that may be such are not taken for classes."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from test_data import PIXELS, encoded, load, write
from test_layouts import flat, reopened
from torch.utils.data import TensorDataset

from raynas import RaynasError
from raynas.data.dataset import load_dataset
from raynas.data.sources import PASSED, DataSettings
from raynas.data.splits import TEST, TRAIN, VALIDATION

ROWS = range(len(PIXELS))
TAGS = [["haze", "road"], ["road"], [], ["haze"], ["water", "road"], ["haze", "road", "water"]]
HOT = np.array([[tag in TAGS[i % 6] for tag in ("haze", "road", "water")] for i in ROWS], "f4")


def csv(root, header, cells, separator=","):
    rows = (f"{i:02d}.png{separator}{cell}" for i, cell in enumerate(cells))
    text = "\n".join([f"file{separator}{header}", *rows])
    return write(root, flat("images", ROWS) | {"labels.csv": text.encode()})


def parquet(root, **columns):
    pq.write_table(pa.table({"image": map(encoded, PIXELS)} | columns), root / "data.parquet")
    return root / "data.parquet"


def passed(data, **settings):
    return load_dataset(DataSettings(source=PASSED, **settings), 0, data)


def noise(count):
    return np.random.default_rng(0).integers(256, size=(count, 4, 4), dtype=np.uint8)


@pytest.mark.parametrize(
    ("written", "separator"),
    [
        ("{:.2f}".format, ","),
        ('"{:,.2f}"'.format, ","),
        ('"${:,.2f}"'.format, ","),
        ("{:.6e}".format, ","),
        ("{} kg".format, ","),
        (lambda x: f"{x}".replace(".", ","), ";"),
        (lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,")), ";"),
        (lambda x: f"{x:,.2f}".translate(str.maketrans(",.-", "\u202f,\u2212")), "\t"),
    ],
)
def test_numbers_are_the_same_however_they_are_written(tmp_path, written, separator):
    values = [100.25 * i - 500 for i in ROWS]
    dataset = load(csv(tmp_path, "price", map(written, values), separator), targets="numbers")
    assert (dataset.classes, dataset.images.labels.dtype) == (["price"], np.float32)
    assert dataset.images.labels.tolist() == [[value] for value in values]
    assert "price from -500 to 5,414.75, mean 2,457.38" in dataset.describe()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "data.unlabelled=skip"),
        ("NaN", "data.unlabelled=skip"),
        ("<5", "no number"),
        ("5k", "one unit"),
        ("1.2.3", "do not fit"),
        ("1e60", "too large"),
        ("1.234", "data.decimal=comma"),
    ],
)
def test_a_cell_that_is_no_clear_number_is_named(tmp_path, cell, message):
    csv(tmp_path, "age", [cell if i == 7 else i for i in ROWS])
    with pytest.raises(
        RaynasError, match=f"line 9 of .*labels.csv has the age '{cell}'.*{message}"
    ):
        load(tmp_path, targets="numbers")


def test_settings_decide_what_unclear_cells_are(tmp_path):
    csv(tmp_path, "age", ["1.234", "", *ROWS[2:]])
    dataset = load(tmp_path, targets="numbers", decimal="comma", unlabelled="skip")
    assert dataset.images.labels.ravel().tolist() == [1234, *ROWS[2:]]
    assert (dataset.images.pixels[1] == PIXELS[2]).all()


def test_several_columns_are_several_outputs_and_none_may_be_constant(tmp_path):
    file = parquet(tmp_path, x=[i / 4 for i in ROWS], y=ROWS, z=[3] * len(ROWS))
    dataset = load(file, targets="numbers", label_column="y, x")
    assert dataset.classes == ["y", "x"]
    assert dataset.images.labels.tolist() == [[i, i / 4] for i in ROWS]
    with pytest.raises(RaynasError, match="'z' is 3 for every training image"):
        load(file, targets="numbers", label_column="x,z")
    with pytest.raises(RaynasError, match="one of x, y, z, or to several"):
        load(file, targets="numbers")


def test_splits_have_each_quantile_and_keep_groups_whole(tmp_path):
    values = np.random.default_rng(0).lognormal(size=400)
    splits = passed((noise(400), values), targets="numbers").splits
    for tenth in np.argsort(values).reshape(10, -1):
        assert np.bincount(splits[tenth]).tolist() == [28, 6, 6]
    csv(tmp_path, "age,patient", (f"{i},{i % 20}" for i in ROWS))
    by_patient = load(tmp_path, targets="numbers").splits.reshape(3, 20)
    assert (by_patient == by_patient[0]).all()
    assert set(by_patient[0]) == {TRAIN, VALIDATION, TEST}


def test_one_image_with_two_numbers_is_a_conflict():
    with pytest.raises(RaynasError, match=r"different numbers: row 0 \(0\) and row 60 \(60\)"):
        passed((PIXELS[[*ROWS, 0]], np.arange(61)), targets="numbers")


def test_folders_may_be_named_for_numbers(tmp_path):
    write(tmp_path, {f"{20 + i // 2}/{i:02d}.png": PIXELS[i] for i in ROWS})
    assert len(load(tmp_path).classes) == 30
    labels = load(tmp_path, targets="numbers").images.labels
    assert labels.ravel().tolist() == [20 + i // 2 for i in ROWS]


@pytest.mark.parametrize(
    "written", [" ".join, ";".join, "|".join, ", ".join, str, lambda tags: str(np.array(tags))]
)
def test_tags_are_read_from_one_column_and_are_no_classes(tmp_path, written):
    csv(tmp_path, "tags", (f'"{written(TAGS[i % 6])}"' for i in ROWS))
    dataset = load(tmp_path, targets="tags")
    assert dataset.classes == ["haze", "road", "water"]
    np.testing.assert_array_equal(dataset.images.labels, HOT, strict=True)
    assert "Tags: haze (30), road (40), water (20)" in dataset.describe()
    with pytest.raises(RaynasError, match=r"--task multilabel.*--task classification"):
        load(tmp_path)
    assert len(load(tmp_path, targets="classes", unlabelled="keep").classes) == 6


@pytest.mark.parametrize(
    "source",
    [
        lambda root: csv(root, "water,road,haze", ("{2:g},{1:g},{0:g}".format(*x) for x in HOT)),
        lambda root: parquet(root, label=[TAGS[i % 6] for i in ROWS]),
        lambda root: parquet(root, label=HOT.tolist()),
        lambda root: parquet(root, haze=HOT[:, 0] > 0, road=HOT[:, 1], water=HOT[:, 2]),
    ],
)
def test_tags_are_read_from_lists_and_from_columns_of_0_and_1(tmp_path, source):
    source = source(tmp_path)
    np.testing.assert_array_equal(load(source, targets="tags").images.labels, HOT)
    with pytest.raises(RaynasError, match=r"--task multilabel.*--task classification"):
        load(source)
    assert len(load(source, targets="classes", unlabelled="keep").classes) == 6


def test_a_stray_comma_and_a_column_without_tags_are_refused(tmp_path):
    csv(tmp_path, "tags", ('"haze, road"' if i == 3 else " ".join(TAGS[i % 6]) for i in ROWS))
    with pytest.raises(RaynasError, match=r"line 5 of .* has a comma in 'haze, road'"):
        load(tmp_path, targets="tags")
    with pytest.raises(RaynasError, match=r"no image in .* has a label"):
        load(csv(tmp_path, "tags", [""] * len(ROWS)), targets="tags")


def test_a_stray_cell_among_0_and_1_is_named(tmp_path):
    csv(tmp_path, "a,b", (f"{i % 2},{-1 if i == 3 else i % 3 % 2}" for i in ROWS))
    with pytest.raises(RaynasError, match=r"line 5 of .* has the b '-1'; write 0 or 1"):
        load(tmp_path, targets="tags")


def test_a_rare_tag_reaches_every_split_and_spellings_can_be_merged():
    tags = [["Rare" if i == 0 else "rare", "a"] if i < 7 else ["ab"[i % 2]] for i in range(200)]
    with pytest.raises(RaynasError, match="the tags 'Rare' and 'rare' differ"):
        passed((noise(200), tags), targets="tags")
    dataset = passed((noise(200), tags), targets="tags", spellings="merge")
    assert dataset.classes == ["a", "b", "rare"]
    assert dataset.images.labels[:, 2].sum() == 7
    assert set(dataset.splits[:7]) == {TRAIN, VALIDATION, TEST}


@pytest.mark.parametrize(
    "labels",
    [
        np.linspace(0, 1, 300),
        np.arange(300) % 50 + 20,
        np.arange(300) % 6 + 2015,
        np.arange(300),
        np.random.default_rng(0).poisson(6, 600),
        np.random.default_rng(0).normal(35, 15, 2000).clip(1).round(),
    ],
)
def test_measurements_need_a_task(labels):
    data = noise(len(labels)), labels
    with pytest.raises(RaynasError, match=r'task="regression" \(--task regression\).*classific'):
        passed(data)
    np.testing.assert_allclose(passed(data, targets="numbers").images.labels[:, 0], labels, 1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(600) % 100,
        np.arange(600) % 120 + 1,
        np.arange(60) % 3 * 4 + 3,
        np.repeat(np.arange(30), np.geomspace(100, 5, 30).astype(int)),
        ["golden retriever", "labrador retriever", "dog", "hot dog", "tench, Tinca tinca"] * 12,
        [f"{rank} of {suit}" for rank in ("ace", "two", "ten") for suit in "wxyz"] * 5,
        ["mild demented", "very mild demented", "non demented", "moderate demented"] * 15,
    ],
)
def test_plain_classes_need_none(labels):
    assert len(passed((noise(len(labels)), labels)).classes) == len(set(labels))


def test_a_torch_data_set_may_have_vectors():
    data = TensorDataset(torch.from_numpy(PIXELS), torch.from_numpy(HOT))
    with pytest.raises(RaynasError, match=r'task="multilabel".*task="regression"'):
        passed(data)
    for targets in ("tags", "numbers"):
        np.testing.assert_array_equal(passed(data, targets=targets).images.labels, HOT)


def test_a_run_that_took_ages_for_classes_reopens_with_its_fingerprint(tmp_path):
    dataset = load(csv(tmp_path, "age", (20 + i // 3 for i in ROWS)), targets="classes")
    rest = np.stack([dataset.images.labels, dataset.splits]).astype("<i8")
    expected = hashlib.sha256(PIXELS.tobytes() + rest.tobytes()).hexdigest()
    assert reopened(tmp_path, dataset).fingerprint() == expected


def test_the_fingerprint_covers_the_numbers_and_the_table_names_the_splits(tmp_path):
    dataset = load(csv(tmp_path, "age", ROWS), targets="numbers")
    assert reopened(tmp_path, dataset, targets="numbers").fingerprint() == dataset.fingerprint()
    csv(tmp_path, "age", [0.5, *ROWS[1:]])
    assert reopened(tmp_path, dataset, targets="numbers").fingerprint() != dataset.fingerprint()
    row = int(np.argmax(dataset.splits == TEST))
    assert dataset.split_table().to_pylist()[row] == {
        "name": f"images/{row:02d}.png",
        "split": "test",
    }
