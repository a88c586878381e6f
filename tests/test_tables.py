"""A table of file names and labels is a source, however it was saved."""

import numpy as np
import pytest
from test_data import PIXELS, load, two_classes, write
from test_layouts import flat, names_in, reopened

from raynas import RaynasError
from raynas.data.sources import DataSettings
from raynas.data.splits import TEST, VALIDATION

PETS = ["cat", "dog"]


def table(header, row, rows=range(40)):
    return "\n".join([header, *map(row, rows)]).encode()


def labels(header="file,label", rows=range(40), name="{:02d}.png"):
    return table(header, lambda i: f"{name.format(i)},{PETS[i % 2]}", rows)


def check(dataset, count=40):
    """Each image of `PIXELS` has its own label."""
    assert dataset.classes == PETS
    found = zip(dataset.images.pixels, dataset.images.labels, strict=True)
    assert {(image.tobytes(), label) for image, label in found} == {
        (PIXELS[i].tobytes(), i % 2) for i in range(count)
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", labels()),
        ("labels.csv", labels("Image Path,Class", name="images/{:02d}.png")),
        ("labels.csv", labels("picture,animal", name="C:\\Users\\me\\images\\{:02d}.PNG")),
        ("labels.csv", labels("id,breed", name="{}")),
        ("labels.csv", labels("").lstrip()),
        ("labels.tsv", labels().replace(b",", b"\t")),
        ("annotations/labels.csv", labels()),
        ("images/metadata.csv", labels("file_name,label")),
        (
            "labels.csv",
            table(",id,photo,label", lambda i: f"{i},{39 - i},{i:02d}.png,{PETS[i % 2]}"),
        ),
    ],
)
def test_a_table_is_read_by_its_own_name_or_its_folder_s(tmp_path, name, text):
    write(tmp_path, flat("images", range(40)) | {name: text})
    for source in (tmp_path, tmp_path / name):
        check(dataset := load(source))
        assert reopened(source, dataset).fingerprint() == dataset.fingerprint()
    assert DataSettings(source=str(tmp_path / name)).layout is None


def test_a_table_saved_by_excel_reads_like_a_clean_one(tmp_path):
    clean = table("file,label", lambda i: f"images/{i:02d}.png,{[2, 10][i % 2]}")
    rows = [f'"IMAGES\\{i:02d}.PNG"; {["2,0", "010"][i % 2]} ;;' for i in range(40)][::-1]
    saved = "\r\n".join(
        ["\ufeffPets, 2025;;;", ";;;", "File ;LABEL;;", *rows[:9], ";;;", *rows[9:]]
    )
    write(tmp_path, flat("images", range(40)) | {"a.csv": clean, "B.CSV": saved.encode()})
    excel = load(tmp_path / "B.CSV")
    assert (excel.classes, excel.fingerprint()) == (
        ["2", "10"],
        load(tmp_path / "a.csv").fingerprint(),
    )


@pytest.mark.parametrize("test_table", [None, "id\n0\n1", "id,label\n0,\n1,", "id,width\n0,9\n1,8"])
def test_kaggle_s_layout(tmp_path, test_table):
    files = {f"train/{i}.png": PIXELS[i] for i in range(40)}
    files |= {f"test/{i}.png": PIXELS[40 + i] for i in range(10)}
    files |= {"train.csv": labels("id,label", name="{}")}
    files |= {"sample_submission.csv": table("id,label", lambda i: f"{i},cat", range(10))}
    dataset = load(
        write(tmp_path, files | ({"test.csv": test_table.encode()} if test_table else {}))
    )
    check(dataset)
    assert np.bincount(dataset.splits).tolist() == [28, 6, 6]
    assert "left out" in dataset.describe()
    check(load(tmp_path / "train.csv"))


HELD = range(40, 50)


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": labels(), "val.csv": labels(rows=HELD)},
        {"train/metadata.csv": labels(), "val/metadata.csv": labels(rows=HELD)},
        {"labels.csv": labels(rows=range(50))},
        {
            "all.csv": table(
                "file,label,split",
                lambda i: f"{i:02d},{PETS[i % 2]},{'dev' if i > 39 else 'Train'}",
                range(50),
            )
        },
    ],
)
def test_tables_give_the_splits(tmp_path, tables):
    dataset = load(write(tmp_path, flat("train", range(40)) | flat("val", HELD) | tables))
    check(dataset, 50)
    assert names_in(dataset, VALIDATION) == set(flat("val", HELD))


def test_numbered_image_folders_beside_a_table_are_no_classes(tmp_path):
    files = flat("images_part_1", range(20)) | flat("images_part_2", range(20, 40))
    text = table("image_id,dx,age", lambda i: f"{i:02d},{PETS[i % 2]},{i}")
    with pytest.raises(RaynasError, match=r"set data\.label_column to one of dx, age"):
        load(write(tmp_path, files | {"metadata.csv": text}))
    check(load(tmp_path, label_column="dx"))


def test_other_pictures_beside_a_table_s_images_are_no_class(tmp_path):
    files = flat("images", range(40)) | {f"masks/{i:02d}.png": PIXELS[59] for i in range(40)}
    write(tmp_path, files | {"labels.csv": labels("id,animal", name="{:02d}")})
    check(load(tmp_path, targets="classes"))
    check(load(tmp_path, label_column="animal"))


def test_a_table_beside_class_folders_adds_groups_and_must_agree(tmp_path):
    before = load(write(tmp_path, two_classes()))
    write(
        tmp_path, {"notes.csv": b"\xff\xfe", "sizes.csv": table("file,w", lambda i: f"{i:02d},9")}
    )
    assert load(tmp_path).fingerprint() == before.fingerprint()
    text = table("file,label,patient_id", lambda i: f"{i:02d},{i % 2},{i // 4}")
    dataset = load(write(tmp_path, {"labels.csv": text}))
    assert dataset.classes == ["a", "b"]
    patients = [int(name[2:4]) // 4 for name in names_in(dataset, TEST)]
    assert set(np.unique(patients, return_counts=True)[1]) == {4}
    write(tmp_path, {"labels.csv": text.replace(b"07,1", b"07,0")})
    with pytest.raises(RaynasError, match=r"labels\.csv disagree with the folders"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"t.csv": labels(rows=range(41))}, r"line 42 of .* names 40\.png, which does not exist"),
        ({"t.csv": labels() + b"\n,cat"}, "line 42 of .* names no file"),
        ({"t.csv": labels().replace(b"03.png,dog", b"03.png,")}, r"label '' of images/03\.png"),
        ({"t.csv": labels().replace(b"03.png,dog", b"03.png,Dog")}, "'Dog' and 'dog' differ"),
        ({"t.csv": labels().replace(b"03.png,dog", b"03.png,dog.")}, r"'dog' and 'dog\.' differ"),
        ({"t.csv": labels().replace(b"03.png,dog", b"03.png,#REF!")}, "label '#REF!' of"),
        ({"t.csv": labels() + b"\n03.png,cat"}, "conflicting labels"),
        ({"t.csv": labels(name="{:02d}"), "images/03.jpg": PIXELS[50]}, r"may be .*03\.jpg or"),
        ({"t.csv": labels().decode().encode("utf-16")}, "save it as 'CSV UTF-8'"),
        ({"t.csv": labels(), "u.csv": labels()}, "both hold labels"),
        (
            {"train.csv": labels(rows=range(30)), "test.csv": labels(rows=[30, 32, 34])},
            "placeholder",
        ),
    ],
)
def test_a_fault_in_a_table_is_named(tmp_path, files, message):
    with pytest.raises(RaynasError, match=message):
        load(write(tmp_path, flat("images", range(40)) | files))
