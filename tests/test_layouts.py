"""Folders and shards are read as their owners mean them, and what is ambiguous is refused."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_data import PIXELS, encoded, load, two_classes, write
from test_sources import LABELS, passed, shard

from raynas import RaynasError
from raynas.data.dataset import reopen_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION


def flat(folder, rows):
    return {f"{folder}/{i:02d}.png": PIXELS[i] for i in rows}


def names_in(dataset, split):
    return {name for name, s in zip(dataset.names(), dataset.splits, strict=True) if s == split}


def reopened(source, dataset, **settings):
    stored = DataSettings(source=str(source), **dataset.settled() | settings)
    return reopen_dataset(stored, dataset.shape[0], dataset.splits)


@pytest.mark.parametrize(
    ("train", "held", "split"),
    [
        ("training_set", "test_set", TEST),
        ("train2017", "val2017", VALIDATION),
        ("seg_train/seg_train", "seg_test/seg_test", TEST),
        ("Training Data", "Testing Data", TEST),
        ("train_images", "test", TEST),
        ("trainset", "devset", VALIDATION),
        ("TRAIN", "DEV", VALIDATION),
        ("PetsTrain", "PetsEval", TEST),
        ("train", "hold-out", TEST),
        ("archive/pets/train", "archive/pets/test", TEST),
        ("train/train", "test", TEST),
        ("train/images", "valid/images", VALIDATION),
        ("train_augmented", "test_original", TEST),
    ],
)
def test_ready_made_splits_are_known_by_many_names(tmp_path, train, held, split):
    held_out = two_classes(f"{held}/", range(40, 50))
    dataset = load(write(tmp_path, two_classes(f"{train}/") | held_out | {"README.md": b""}))
    assert (dataset.classes, names_in(dataset, split)) == (["a", "b"], set(held_out))
    assert reopened(tmp_path, dataset).fingerprint() == dataset.fingerprint()


def test_eval_validates_beside_a_test_folder(tmp_path):
    parts = two_classes("eval/", range(40, 50)), two_classes("test/", range(50, 60))
    dataset = load(write(tmp_path, two_classes("train/") | parts[0] | parts[1]))
    assert [names_in(dataset, split) for split in (VALIDATION, TEST)] == list(map(set, parts))


def test_splits_may_lie_within_the_classes(tmp_path):
    files = {f"{'ab'[i % 2]}/{'test' if i < 8 else 'train'}/{i}.png": PIXELS[i] for i in range(40)}
    dataset = load(write(tmp_path, files))
    assert names_in(dataset, TEST) == {name for name in files if "test" in name}


@pytest.mark.parametrize(
    "folder", ["test", "test1", "test/test", "test/unknown", "seg_pred/seg_pred"]
)
def test_an_unlabelled_folder_is_left_out_and_counted(tmp_path, folder):
    dataset = load(write(tmp_path, two_classes("train/") | flat(folder, range(40, 50))))
    assert np.bincount(dataset.splits).tolist() == [28, 6, 6]
    assert f"without labels in {folder.split('/')[0]}/ left out: 10" in dataset.describe()


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["flask", "test_tube"],
        ["test_tube", "train"],
        ["bus", "test_tube", "train_station"],
        ["invalid", "valid"],
        ["Dev", "Maria"],
        ["leases", "manifests", "runs"],
    ],
)
@pytest.mark.parametrize("wrapper", ["", "archive/photos/"])
def test_a_class_may_have_a_split_s_name(tmp_path, classes, wrapper):
    files = {f"{wrapper}{classes[i % len(classes)]}/{i}.png": PIXELS[i] for i in range(42)}
    assert load(write(tmp_path, files)).classes == classes


def test_a_class_of_trains_may_have_subfolders(tmp_path):
    files = {f"{['bus', 'train'][i % 2]}/trip{i % 10}/{i}.png": PIXELS[i] for i in range(40)}
    assert load(write(tmp_path, files)).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (flat("train", range(20)) | flat("test", range(20, 40)), "no classes; .* CSV"),
        (flat("train2017", range(20)) | flat("val2017", range(20, 40)), "no classes"),
        (two_classes("val/") | two_classes("test/", range(40, 50)), "no folder for training"),
        (two_classes() | two_classes("test/", range(40, 50)), "no folder for training"),
        (two_classes("train/") | flat("extra", range(40, 50)), "also 'extra'"),
        (two_classes() | flat("A", range(40, 50)), "'A' and 'a' differ .*spellings=merge"),
        (two_classes() | flat("a ", range(40, 50)), "'a' and 'a ' differ"),
        (two_classes() | flat("-1", range(40, 50)), "'-1' of -1/40.png .*unlabelled=skip"),
        ({"train.zip": b"PK", "train.csv": b"id,label\n1,a\n"}, r"train\.zip is an archive"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, files, message):
    with pytest.raises(RaynasError, match=message):
        load(write(tmp_path, files))


@pytest.mark.parametrize("name", ["photos.zip", "photos.tar", "photos.TAR.GZ", "photos.7z"])
def test_an_archive_is_to_be_unpacked(tmp_path, name):
    with pytest.raises(RaynasError, match="is an archive; unpack it"):
        load(write(tmp_path, {name: b"x"}) / name)


def test_a_broken_link_stops_a_new_run_but_not_a_stored_one(tmp_path):
    dataset = load(write(tmp_path, two_classes()))
    (tmp_path / "c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(RaynasError, match="c is a link that leads nowhere"):
        load(tmp_path)
    assert reopened(tmp_path, dataset).fingerprint() == dataset.fingerprint()


def test_spellings_are_merged_or_kept_as_told(tmp_path):
    write(tmp_path, two_classes() | flat("A", range(40, 50)) | flat("a ", range(50, 60)))
    assert "Classes: a (40), b (20)" in load(tmp_path, spellings="merge").describe()
    kept = load(tmp_path, spellings="keep")
    assert "A (10), a (20), 'a ' (10), b (20)" in kept.describe()
    assert reopened(tmp_path, kept).fingerprint() == kept.fingerprint()


@pytest.mark.parametrize("missing", [-1, ""])
def test_a_missing_label_is_no_class_unless_told(missing):
    labels = [missing] * 10 + [type(missing)(i % 2) for i in range(50)]
    with pytest.raises(RaynasError, match=rf"label '{missing}' of row 0 \(10 in all\)"):
        passed((PIXELS, labels))
    skipped = passed((PIXELS, labels), unlabelled="skip")
    np.testing.assert_equal(skipped.images.pixels, PIXELS[10:])
    assert (skipped.classes, next(skipped.names())) == (["0", "1"], "row 10")
    assert len(passed((PIXELS, labels), unlabelled="keep").classes) == 3


def test_minus_one_and_one_are_two_classes():
    assert passed((PIXELS, 2 * LABELS - 1)).classes == ["-1", "1"]


def test_skipping_unlabelled_rows_keeps_hugging_face_s_names(tmp_path):
    shard(tmp_path / "train.parquet", np.arange(60), np.arange(60) % 3 - 1)
    assert "zebra (20), ant (20)" in load(tmp_path, unlabelled="skip").describe()


@pytest.mark.parametrize(
    ("name", "split"), [("dev", VALIDATION), ("holdout", TEST), ("eval", TEST)]
)
def test_held_out_shards_are_known_by_many_names(tmp_path, name, split):
    shard(tmp_path / "train-00000.parquet", np.arange(5, 55))
    shard(tmp_path / f"{name}-00000.parquet", [0, 1, 58, 59])
    held = names_in(load(tmp_path), split)
    assert held == {f"row {row} of {name}-00000.parquet" for row in range(4)}


def test_a_shard_of_no_known_split_is_refused_and_one_without_labels_left_out(tmp_path):
    shard(tmp_path / "train.parquet", np.arange(50))
    pq.write_table(pa.table({"image": [encoded(PIXELS[50])]}), tmp_path / "test.parquet")
    assert "images in unlabelled shards left out: 1" in load(tmp_path).describe()
    shard(tmp_path / "challenge.parquet", [58, 59])
    with pytest.raises(RaynasError, match=r"challenge\.parquet .* gives no split"):
        load(tmp_path)
    assert len(load(tmp_path, literal=True).images) == 52


def test_a_literal_reading_takes_the_subfolders_as_classes(tmp_path):
    write(tmp_path, two_classes("training_set/") | two_classes("test_set/", range(40, 60)))
    assert load(tmp_path, literal=True, groups=False).classes == ["test_set", "training_set"]


@pytest.mark.parametrize("out", ["runs/20250101-120000", "out", "a/trial", "work/x/y"])
@pytest.mark.parametrize("record", ["leases/00000001.json", "manifests/00000001.json", None])
@pytest.mark.parametrize("literal", [False, True])
def test_a_run_inside_the_data_is_not_data(tmp_path, out, record, literal):
    dataset = load(write(tmp_path, two_classes()))
    (tmp_path / out / "leases").mkdir(parents=True)
    if record:
        write(tmp_path / out, {record: b"{}", "front.parquet": b"x", "chart.png": PIXELS[50]})
    assert load(tmp_path, literal=literal).describe() == dataset.describe()
    assert reopened(tmp_path, dataset, literal=literal).fingerprint() == dataset.fingerprint()


def test_a_run_beside_shards_is_no_shard(tmp_path):
    shard(tmp_path / "train.parquet", np.arange(60))
    before = load(tmp_path).fingerprint()
    write(tmp_path / "runs/a", {"manifests/00000001.json": b"{}", "front.parquet": b"x"})
    assert load(tmp_path).fingerprint() == before


def test_the_description_shows_the_first_and_the_rarest_classes_as_plain_text():
    labels = [f"c{i % 14:02d}" for i in range(56)] + ["z\x1b[2J\n"] * 3 + ["zz"]
    first, classes, groups = passed((PIXELS, labels)).describe().split("\n")
    assert first.endswith("in 16 classes") and groups.startswith("Groups: none")
    assert classes.startswith("Classes: c00 (4), c01 (4)")
    assert r"and 9 more; the rarest: zz (1), 'z\x1b[2J\n' (3), c00 (4)" in classes
    with pytest.raises(RaynasError, match=r"class 'x\\x1b'|\(x\\x1b\)"):
        passed((PIXELS[[*range(59), 0]], ["a", "b"] * 29 + ["a", "x\x1b"]))


def test_conflicting_labels_are_refused_by_name(tmp_path):
    write(tmp_path, flat("animal", range(20)) | flat("pet", range(20)) | flat("x", range(20, 40)))
    with pytest.raises(RaynasError, match=r"40 images have conflicting .*animal/00\.png.* pet/00"):
        load(tmp_path)


def test_a_few_conflicts_are_left_out_on_both_sides_and_named(tmp_path):
    dataset = load(write(tmp_path, two_classes() | {"b/stray.png": PIXELS[0]}), conflicts=0.1)
    assert names_in(dataset, DUPLICATE) == {"a/00.png", "b/stray.png"}
    assert "Conflicting labels: a/00.png (a) and b/stray.png (b)" in dataset.describe()
    assert "duplicates" not in dataset.describe()
    assert set(dataset.split(TRAIN).labels) == {0, 1}
