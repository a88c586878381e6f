"""The data, the fine-tuned originals and the plain training loop of the pretrained benchmarks.

python benchmarks/originals.py DATA_FOLDER CACHE_FOLDER
"""

import argparse
import ctypes
import io
import itertools
import math
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

SIDES = {"flowers": 128, "cifar10": 64}
CLASSES = {"flowers": 5, "cifar10": 10}
RATES = {"resnet18.a1_in1k": 2e-3, "mobilenetv3_large_100.ra_in1k": 1e-3}
MODELS = list(RATES)
SECONDS = dict(zip(MODELS, [300, 180], strict=True))  # of CPU time, for all of a tool's budgets
MEAN = 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
EPOCHS = 4
RAMP = 0.05
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


def use_one_core():
    """Use one thread, and have glibc keep freed memory, which saves page faults at every step."""
    torch.set_num_threads(1)
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def read_images(file, side):
    """Return a function from row numbers to (images, labels)."""
    table = pq.read_table(file, columns=["image", "label"])
    labels = np.unique(table["label"].to_pylist(), return_inverse=True)[1].astype(np.int64)

    def decode(row):
        image = Image.open(io.BytesIO(table["image"][row].as_py())).convert("RGB")
        return np.asarray(ImageOps.fit(image, (side, side), Image.BICUBIC))

    return lambda rows: (np.stack([decode(row) for row in rows]), labels[rows])


def decode_splits(name, folder):
    rng, side = np.random.default_rng(0), SIDES[name]
    if name == "flowers":
        take = read_images(folder / "flowers.parquet", side)
        return [take(rows) for rows in np.split(rng.permutation(3670), [2048, 2670])]
    take = read_images(folder / "cifar10_train.parquet", side)
    take_test = read_images(folder / "cifar10_test.parquet", side)
    rows = rng.permutation(50_000)
    return [take(rows[:5000]), take(rows[5000:6000]), take_test(np.arange(10_000))]


def load_splits(name, folder, cache):
    """Return {split: (uint8 images [n, h, w, 3], int64 labels)}."""
    file = Path(cache) / f"{name}.npz"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, *itertools.chain(*decode_splits(name, Path(folder))))
    with np.load(file) as stored:
        arrays = iter(stored.values())
        return {split: (next(arrays), next(arrays)) for split in ("train", "validation", "test")}


def normalise(images):
    """Turn uint8 [n, h, w, 3] into a channels-last float [n, 3, h, w], as ImageNet models want."""
    return torch.from_numpy(images).permute(0, 3, 1, 2).float().sub_(MEAN).div_(STD)


def resize(inputs, resolution):
    if resolution in (None, inputs.shape[-1]):
        return inputs
    return F.interpolate(inputs, resolution, mode="bilinear", antialias=True)


def batches(split, size, seed):
    """Yield (rows, inputs, labels) for ever, with flips and shifts of an eighth of the side."""
    images, labels = split
    rng, side = np.random.default_rng(seed), images.shape[1]
    shift = side // 8
    padded = np.pad(images, [(0, 0), (shift, shift), (shift, shift), (0, 0)], mode="reflect")
    sources = padded, np.ascontiguousarray(padded[:, :, ::-1])
    while True:
        order = rng.permutation(len(images))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            draws = rng.integers([2, 2 * shift + 1, 2 * shift + 1], size=(size, 3))
            crops = [
                sources[flip][row, top : top + side, left : left + side]
                for row, (flip, top, left) in zip(rows, draws, strict=True)
            ]
            yield rows, normalise(np.stack(crops)), torch.from_numpy(labels[rows])


def count_macs(model, resolution):
    """Return the multiply-accumulates for one image."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, 3, resolution, resolution))
    return counter.get_total_flops() // 2


def prefers_bf16(model):
    """Where a CPU has it, bf16 trains ResNet-18 up to 2x as fast, and MobileNetV3 only 0.7x."""
    convolutions = (each for each in model.modules() if isinstance(each, torch.nn.Conv2d))
    return HAS_BF16 and all(each.groups == 1 for each in convolutions)


@torch.no_grad()
def predict(model, images, resolution=None):
    model.eval().to(memory_format=torch.channels_last)
    chunks = np.split(images, range(64, len(images), 64))
    with torch.autocast("cpu", enabled=prefers_bf16(model)):
        return torch.cat([model(resize(normalise(chunk), resolution)) for chunk in chunks]).float()


def accuracy(model, split, resolution=None):
    """Return a percentage."""
    images, labels = split
    guesses = predict(model, images, resolution).argmax(1).numpy()
    return round(100 * float((guesses == labels).mean()), 2)


def distillation_loss(logits, labels, targets, temperature, weight):
    student, teacher = (F.log_softmax(each / temperature, 1) for each in (logits, targets))
    divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return weight * temperature**2 * divergence + (1 - weight) * F.cross_entropy(logits, labels)


def fine_tune(
    model,
    split,
    *,
    seconds=None,
    steps=None,
    teacher=None,
    resolution=None,
    rate=3e-3,
    batch=32,
    temperature=4.0,
    weight=0.9,
    seed=0,
):
    """Train in place for so many CPU `seconds`, or `steps`, and return the number of steps.

    `teacher(step, rows, inputs)` gives the logits to distil from.
    """
    start, bf16 = time.process_time(), prefers_bf16(model)
    model.train().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    for step, (rows, inputs, labels) in enumerate(batches(split, batch, seed)):
        done = step / steps if steps else (time.process_time() - start) / seconds
        if done >= 1:
            break
        factor = min(done / RAMP, (1 + math.cos(math.pi * done)) / 2)
        optimiser.param_groups[0]["lr"] = rate * factor
        with torch.autocast("cpu", enabled=bf16):
            logits = model(resize(inputs, resolution)).float()
        if teacher:
            targets = teacher(step, rows, inputs)
            loss = distillation_loss(logits, labels, targets, temperature, weight)
        else:
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval()
    return step


def original(model, data, folder, cache):
    """Return the timm `model` fine-tuned on `data`. It takes ImageNet-normalised input."""
    file = Path(cache) / f"{data}-{model}.safetensors"
    if not file.exists():
        torch.manual_seed(0)
        network = timm.create_model(model, pretrained=True, num_classes=CLASSES[data])
        torch.nn.init.zeros_(network.get_classifier().weight)
        train = load_splits(data, folder, cache)["train"]
        fine_tune(network, train, steps=EPOCHS * (len(train[1]) // 32), rate=RATES[model])
        save_file({key: value.contiguous() for key, value in network.state_dict().items()}, file)
    network = timm.create_model(model, num_classes=CLASSES[data])
    network.load_state_dict(load_file(file))
    return network.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cache", type=Path)
    args = parser.parse_args()
    use_one_core()
    for data, model in itertools.product(SIDES, MODELS):
        network = original(model, data, args.folder, args.cache)
        splits = load_splits(data, args.folder, args.cache)
        scores = {name: accuracy(network, splits[name]) for name in ("validation", "test")}
        print(data, model, count_macs(network, SIDES[data]), "MACs", scores, flush=True)


if __name__ == "__main__":
    main()
