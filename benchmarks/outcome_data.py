"""The folders of images that `outcome.py` hands to each contender, and the images it keeps back."""

import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

NAMES = ("flowers", "cifar10", "fashion")
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
GIVEN, KEPT, KEPT_FLOWERS = 4000, 5000, 1000
TUNING_SEEDS = 100  # from this seed on, the images kept back are no test images


def folders(source, cache, name, seed):
    """Return the folder to learn from and the one to be judged on, each with a folder per class."""
    root = Path(cache, "images", f"{name}-{seed}")
    if not (root / "done").exists():
        for part, examples in zip(("given", "kept"), _drawn(source, name, seed), strict=True):
            for row, (content, label, suffix) in enumerate(examples):
                (root / part / str(label)).mkdir(parents=True, exist_ok=True)
                (root / part / str(label) / f"{row}.{suffix}").write_bytes(content)
        (root / "done").touch()
    return root / "given", root / "kept"


def _drawn(source, name, seed):
    if name == "flowers":
        everything = _parquet(source / "flowers.parquet")
        order = np.random.default_rng(0).permutation(len(everything))
        train, test = ([everything[i] for i in x] for x in np.split(order, [-KEPT_FLOWERS]))
        return (train[:-800], train[-800:]) if seed >= TUNING_SEEDS else (train, test)
    if name == "cifar10":
        train, test = (_parquet(source / f"cifar10_{x}.parquet") for x in ("train", "test"))
    else:
        train, test = map(_fashion, ("train", "t10k"))
    rows = np.random.default_rng(seed).permutation(len(train))
    kept = [train[i] for i in rows[-KEPT:]] if seed >= TUNING_SEEDS else test[:KEPT]
    drawn = [train[i] for i in rows[:GIVEN]], kept
    return drawn if name == "cifar10" else ([_as_png(*x) for x in part] for part in drawn)


def _parquet(file):
    table = pq.read_table(file, columns=["image", "label"]).to_pydict()
    return [(image, label, "jpg") for image, label in zip(*table.values(), strict=True)]


def _fashion(split):
    def read(kind, offset):
        content = gzip.decompress((FASHION / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    images = read("images-idx3", 16).reshape(-1, 28, 28)
    return list(zip(images, read("labels-idx1", 8), strict=True))


def _as_png(pixels, label):
    Image.fromarray(pixels).save(content := io.BytesIO(), "png")
    return content.getvalue(), label, "png"
