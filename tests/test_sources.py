"""Every kind of source gives the same images, in memory or streamed."""

import gzip
import hashlib
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from test_data import PIXELS, encoded, load, two_classes, write
from torch.utils.data import IterableDataset, TensorDataset
from torchvision import datasets, transforms

from raynas import RaynasError
from raynas.data.augmentation import Augmentation
from raynas.data.batches import ImageBatches
from raynas.data.dataset import load_dataset, reopen_dataset
from raynas.data.decoding import Crop, decode
from raynas.data.sources import PASSED, DataSettings
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION

LABELS = np.arange(60) // 30
CPU = torch.device("cpu")


def passed(data, **settings):
    return load_dataset(DataSettings(source=PASSED, **settings), 0, data)


def shard(file, rows, labels=LABELS, names=("zebra", "ant")):
    images = [{"bytes": encoded(PIXELS[row]), "path": None} for row in rows]
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"image": images, "label": labels[rows]})
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(about)}), file, row_group_size=7
    )


@pytest.fixture
def shards(tmp_path):
    for index, rows in enumerate(np.split(np.arange(60), [25, 26])):
        shard(tmp_path / f"set/data/train-0000{index}-of-00003.parquet", rows)
    (tmp_path / "set/README.md").write_text("A data set")
    return tmp_path / "set"


class Flowing(IterableDataset):
    def __iter__(self):
        return (
            {"image": Image.fromarray(x), "label": y} for x, y in zip(PIXELS, LABELS, strict=True)
        )


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS, LABELS.tolist()),
        (PIXELS / 255, LABELS.astype(float)),
        (PIXELS.astype(int).transpose(0, 3, 1, 2), LABELS.astype(str)),
        [list(map(Image.fromarray, PIXELS)), LABELS[:, None]],
        TensorDataset(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)),
        Flowing(),
    ],
)
def test_arrays_and_torch_data_sets_give_the_images_of_the_files(shards, data):
    assert passed(data).fingerprint() == load(shards).fingerprint()


def test_an_image_folder_data_set_keeps_its_class_names_and_must_not_be_random(tmp_path):
    write(tmp_path, two_classes())
    dataset = passed(datasets.ImageFolder(tmp_path, transforms.ToTensor()))
    assert (dataset.classes, dataset.fingerprint()) == (["a", "b"], load(tmp_path).fingerprint())
    with pytest.raises(RaynasError, match="remove its random transforms"):
        passed(datasets.ImageFolder(tmp_path, transforms.RandomHorizontalFlip()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((PIXELS, LABELS[1:]), "60 images and 59 labels"),
        ((PIXELS / 127 - 1, LABELS), "not normalised"),
        ((PIXELS.astype(float), LABELS), "outside 0 to 1"),
        ((PIXELS.reshape(60, -1), LABELS), r"shape \(162,\)"),
        ((PIXELS, np.eye(2)[LABELS]), "look like lists"),
        (PIXELS, r"\(images, labels\)"),
        (None, "pass them again"),
    ],
)
def test_bad_arrays_are_explained(data, message):
    with pytest.raises(RaynasError, match=message):
        passed(data)


def test_hugging_face_s_splits_and_class_names(shards):
    shard(shards / "data/validation-00000-of-00001.parquet", [0, 59])
    shard(shards / "data/test-00000-of-00001.parquet", [1, 2], np.full(60, -1))
    dataset = load(shards, test=0)
    assert dataset.classes == ["zebra", "ant"]
    assert np.bincount(dataset.splits).tolist() == [58, 2, 0, 2]
    assert next(dataset.names()) == "row 0 of data/train-00000-of-00003.parquet"
    assert load(shards, val_is_test=True).splits[-2:].tolist() == [TEST, TEST]
    shard(shards / "data/train-extra.parquet", [3], names=("ant", "zebra"))
    with pytest.raises(RaynasError, match="name their classes differently"):
        load(shards)


@pytest.mark.parametrize("kind", ["folder", "shards", "arrays"])
def test_streamed_batches_are_those_from_memory_on_any_rank_and_from_any_step(
    tmp_path, shards, kind
):
    def dataset(stream):
        settings = {"stream": stream, "size": "5x7", "root": str(tmp_path / "cache")}
        if kind == "arrays":
            return passed((PIXELS, LABELS), **settings)
        files = two_classes() | {"a/copy.png": PIXELS[0]}
        return load(shards if kind == "shards" else write(tmp_path / "f", files), **settings)

    held, streamed = dataset(False), dataset(True)
    assert streamed.streamed and not held.streamed
    np.testing.assert_equal(streamed.splits, held.splits)
    np.testing.assert_equal(np.asarray(streamed.split(VALIDATION).pixels), held.split(1).pixels)
    augmentation = Augmentation(flip=True, jitter=0.4, cutout=0.5)
    images = held.split(TRAIN), pickle.loads(pickle.dumps(streamed.split(TRAIN)))
    whole, parts = (ImageBatches(part, 8, augmentation, 0, CPU, loaders=2) for part in images)
    for step, rank in [(2, 0), (3, 0), (4, 0), (5, 0), (1, 1)]:
        for share, everything in zip(
            parts.get(step, rank, 2)[:2], whole.get(step)[:2], strict=True
        ):
            torch.testing.assert_close(share, everything[rank::2])


def test_images_that_do_not_fit_are_streamed_and_checked_first(tmp_path, monkeypatch):
    write(tmp_path, two_classes() | {"b/copy.png": PIXELS[1]})
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10_000}))
    dataset = load(tmp_path)
    assert dataset.streamed and (dataset.splits == DUPLICATE).sum() == 1
    settings = DataSettings(source=str(tmp_path), stream=True, size="6x9")
    assert reopen_dataset(settings, 3, dataset.splits).fingerprint() == (
        before := dataset.fingerprint()
    )
    write(tmp_path, {"b/copy.png": b"spoilt"})
    assert reopen_dataset(settings, 3, dataset.splits).fingerprint() != before
    with pytest.raises(RaynasError, match=r"b/copy\.png: not a known format"):
        load(tmp_path)


def test_a_trainer_that_cannot_read_the_images_names_its_host(tmp_path):
    images = load(write(tmp_path / "here", two_classes()), stream=True).split(TRAIN)
    batches = ImageBatches(images, 8, Augmentation(), 0, CPU)
    (tmp_path / "here").rename(tmp_path / "gone")
    with pytest.raises(RaynasError, match=r"^on .*: cannot read the image .*No such file"):
        batches.get(0)
    with pytest.raises(RaynasError, match=r"cannot stream the images: .* at the same path"):
        ImageBatches(images, 8, Augmentation(), 0, CPU)


def test_crops_come_from_the_original_and_follow_the_seed():
    ramp = np.tile(np.arange(200, dtype=np.uint8), (100, 1))
    assert decode(encoded(ramp), "", (2, 2), 0.5)[0, :, 0] == pytest.approx([87, 112], abs=3)
    corner = decode(encoded(ramp), "", (2, 2), Crop(0.125, 1, 1, 0))  # 50x50, at the right edge
    assert corner[0, :, 0] == pytest.approx([162, 186], abs=3)
    images = passed(
        (np.stack([ramp + i for i in range(40)]), np.arange(40) % 2), size=4, stream=True
    )
    first, again, plain = (
        ImageBatches(images.split(TRAIN), 8, Augmentation(shift=0, crop=crop), 0, CPU).get(3)[0]
        for crop in (0.1, 0.1, 1)
    )
    assert torch.equal(first, again)
    spans = [(x[:, 0, 0, -1] - x[:, 0, 0, 0]).abs() for x in (first, plain)]
    assert spans[0].std() > 0.02 and spans[0].mean() < spans[1].mean()


def checksum(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


def test_fashion_mnist_from_a_folder_of_its_archives(tmp_path, monkeypatch):
    grey = np.ascontiguousarray(PIXELS[..., 0])
    for part, rows in {"train": slice(50), "t10k": slice(50, 60)}.items():
        for kind, array in {"images-idx3": grey[rows], "labels-idx1": LABELS[rows]}.items():
            header = struct.pack(f">{array.ndim + 1}i", 2048 + array.ndim, *array.shape)
            file = tmp_path / f"{part}-{kind}-ubyte.gz"
            file.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [])
    dataset = load("fashion-mnist", root=str(tmp_path))
    np.testing.assert_equal(dataset.split(TEST).pixels[..., 0], grey[50:])
    assert dataset.classes == ["T-shirt/top", "Trouser"]
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_unpickled_only_with_the_official_checksums(tmp_path, monkeypatch, name):
    kind = getattr(datasets, name.upper())
    monkeypatch.setattr(kind, "url", (tmp_path / "no archive").as_uri())
    images = np.random.default_rng(0).integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
    contents = {
        "train": {"data": images[:20].reshape(20, -1), "labels": [0, 1] * 10},
        "test": {"data": images[20:].reshape(10, -1), "labels": [0, 1] * 5},
        "meta": {"names": ["cat", "dog"]},
    }
    folder = write(tmp_path / kind.base_folder, {n: pickle.dumps(c) for n, c in contents.items()})
    with pytest.raises(RaynasError, match=f"{name} is not in data.root=.* cannot be downloaded"):
        load(name, root=str(tmp_path))
    for part in ("train", "test"):
        monkeypatch.setattr(kind, f"{part}_list", [[part, checksum(folder / part)]])
    meta = {"filename": "meta", "key": "names", "md5": checksum(folder / "meta")}
    monkeypatch.setattr(kind, "meta", meta)
    dataset = load(name, root=str(tmp_path))
    np.testing.assert_equal(dataset.split(TEST).pixels, images[20:].transpose(0, 2, 3, 1))
    assert dataset.classes == ["cat", "dog"]


def test_a_folder_named_like_a_public_set_is_that_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "cifar10", two_classes())
    assert load("cifar10").classes == ["a", "b"]
