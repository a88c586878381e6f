"""Public data sets, by name."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from raynas.data.columns import Columns
from raynas.data.listing import Listing
from raynas.data.objects import list_arrays
from raynas.data.splits import TEST, TRAIN
from raynas.errors import RaynasError

DIGITS = "digits"
TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}


def list_digits() -> Listing:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return list_arrays(pixels, digits.target, Columns())


def list_torchvision(name: str, root: Path) -> Listing:
    """Return one of torchvision's data sets, with its official test split.

    CIFAR's files are pickles, which torchvision opens only if they have the official checksums.
    """
    from torchvision import datasets  # slow to import

    kind: Any = getattr(datasets, TORCHVISION[name])
    try:
        with TemporaryDirectory() as scratch:
            folder = root
            archives = [root / file for file, _ in getattr(kind, "resources", ())]
            # Debian's package has loose archives that were packed anew, with other checksums.
            if archives and all(map(Path.exists, archives)):
                folder = Path(scratch)
                raw = folder / kind.__name__ / "raw"
                raw.mkdir(parents=True)
                for archive in archives:
                    datasets.utils.extract_archive(archive, raw)
            train, test = (kind(folder, train, download=True) for train in (True, False))
    except (OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise RaynasError(
            f"{name} is not in data.root={root}, and cannot be downloaded: {reason}"
        ) from None
    listing = list_arrays(
        np.concatenate([train.data, test.data]),
        np.concatenate([train.targets, test.targets]),
        Columns(),
        train.classes,
    )
    return replace(listing, splits=np.repeat([TRAIN, TEST], [len(train), len(test)]))
