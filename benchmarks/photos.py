"""Fashion-MNIST (Xiao, Rasul and Vollgraf) as a folder of files of mixed size, mode and format."""

from pathlib import Path

import numpy as np
from PIL import Image

from raynas.data.public import list_torchvision

KINDS = [
    ("L", "png"),
    ("RGB", "JPG"),
    ("RGBA", "png"),
    ("P", "gif"),
    ("CMYK", "jpeg"),
    ("I;16", "tif"),
    ("RGB", "webp"),
    ("turned", "jpg"),
]


def write_photos(root: Path, count: int, source: Path) -> Path:
    """`source` holds the IDX files, as Debian's dataset-fashion-mnist does."""
    if root.exists():
        return root
    listing, rng = list_torchvision("fashion-mnist", source), np.random.default_rng(0)
    for row, pixels in enumerate(listing.reader.take(np.arange(count))):
        mode, suffix = KINDS[row % len(KINDS)]
        image, options = (
            Image.fromarray(pixels[..., 0]).resize(rng.integers(24, 41, 2).tolist()),
            {},
        )
        if mode == "I;16":
            image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
        elif mode == "turned":
            image, options["exif"] = image.transpose(Image.ROTATE_90), Image.Exif()
            options["exif"][0x0112] = 6
        else:
            image = image.convert(mode)
        folder = root / listing.classes[listing.labels[row]].replace("/", " or ")
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"modèle {row}.{suffix}", **options)
    for stray in (root / ".DS_Store", root / "Thumbs.db", folder / "Thumbs.db"):
        stray.write_bytes(b"\0")
    return root
