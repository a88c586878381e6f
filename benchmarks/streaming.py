"""Streaming: memory as the data grows, and images a second for each core beside torchvision.

    python benchmarks/streaming.py --data DIR

The images are made from CIFAR-10's: distinct 32x32 JPEGs for the memory, and 500x375 mosaics, about
the size of ImageNet's files, for the rate at 224x224. Rates count the CPU time of all processes.
Memory is what a trainer and its loader hold beside the libraries, and in brackets the driver's peak
as it checks the images.
"""

import io
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from workloads import in_new_process

from raynas.data.augmentation import Augmentation
from raynas.data.batches import ImageBatches
from raynas.data.dataset import load_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import TRAIN

BATCH, SHARD, FLAT = 128, 25_000, 1.1


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def write(root, files):
    """The same files as class folders and as Parquet shards."""
    for label in range(10):
        (root / f"folders/{label}").mkdir(parents=True)
    (root / "shards").mkdir()
    for shard, images in enumerate(iter(lambda: list(islice(files, SHARD)), [])):
        labels = np.arange(len(images)) % 10
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            (root / f"folders/{label}/{shard}-{row}.jpg").write_bytes(image)
        pq.write_table(
            pa.table({"image": images, "label": labels}), root / f"shards/{shard}.parquet"
        )


def checked(device, source, size):
    """The driver's part. It returns what trainers are sent."""
    settings = DataSettings(source=str(source), size=size, stream=True, root=str(source.parent))
    return load_dataset(settings, 0).split(TRAIN)


def our_batches(images, device):
    augmentation = Augmentation(shift=0, flip=True, crop=0.08)
    batches = ImageBatches(images, BATCH, augmentation, 0, device, 1)
    return map(batches.get, range(10**9))


def their_batches(source, size):
    steps = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
    images = datasets.ImageFolder(source, transforms.Compose([*steps, transforms.ToTensor()]))
    loader = DataLoader(images, BATCH, True, num_workers=1, multiprocessing_context="fork")
    while True:
        yield from loader


def stream(device, source, size, steps):
    """Images for each second of CPU time, and the memory in MB of the process and its loader."""
    batches = (
        their_batches(source, size) if isinstance(source, Path) else our_batches(source, device)
    )

    def family():
        return [psutil.Process(), *psutil.Process().children()]

    for count in (8, steps):
        began = sum(sum(process.cpu_times()[:4]) for process in family())
        for _ in islice(batches, count):
            pass
    spent = sum(sum(process.cpu_times()[:4]) for process in family()) - began
    loaders = sum(process.memory_full_info().uss for process in family()[1:])
    return steps * BATCH / spent, workloads.process_kb("RssAnon") / 1e3 + loaders / 1e6


def main():
    parser = workloads.arguments(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[50_000, 500_000])
    args = parser.parse_args()
    pixels, rng = workloads.cifar(args.data).images.pixels, np.random.default_rng(0)

    def small(row):
        return jpeg(np.roll(pixels[row % len(pixels)], row // len(pixels), 0))

    def large(_):
        tiles = pixels[rng.integers(len(pixels), size=(12, 16))]
        return jpeg(tiles.swapaxes(1, 2).reshape(384, 512, 3)[:375, :500])

    rows = []
    for count, size, make, steps in [
        *((count, 32, small, 150) for count in args.sizes),
        (3000, 224, large, 24),
    ]:
        with TemporaryDirectory() as folder:
            write(root := Path(folder), map(make, range(count)))
            contenders = {"ImageFolder": "folders", "Folders": "folders", "Parquet": "shards"}
            rows.append({"Images": count, "Size": size})
            for name, kind in contenders.items():
                source, peak = root / kind, ""
                if name != "ImageFolder":
                    source, driver = in_new_process(checked, args, source, size)
                    peak = f" ({1000 * driver:.0f})"
                (rate, memory), _ = in_new_process(stream, args, source, size, steps)
                rows[-1] |= {f"{name}, images/s": round(rate), f"{name}, MB": f"{memory:.0f}{peak}"}
    workloads.print_table(rows)
    quick = all(
        row[f"{kind}, images/s"] >= row["ImageFolder, images/s"]
        for row in rows
        for kind in ("Folders", "Parquet")
    )
    flat = all(
        int(rows[-2][key].split()[0]) <= FLAT * int(rows[0][key].split()[0])
        for key in ("Folders, MB", "Parquet, MB")
    )
    raise SystemExit(not (quick and flat))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
