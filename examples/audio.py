"""Search for a small network that recognises spoken digits.

    python examples/audio.py spoken_digits.parquet runs/spoken

The file has the columns `audio` (a 16-bit mono WAV file at 8 kHz), `label` and `take`. The data is
the Free Spoken Digit Dataset, by Zohar Jackson and contributors (CC BY-SA 4.0).
"""

import argparse
import io
import wave

import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

import raynas

TASK = raynas.Task(functional.cross_entropy, MulticlassAccuracy(10, average="micro"))
SETTINGS = {
    "training": {"epochs": 60, "learning_rate": 0.005},
    "scoring": {"calibration_images": 128},
    "shrinking": {"stages": 2, "paths": 50},
    "search": {"evaluations": 300, "population": 30},
    "confirm": {"trainings": 10, "random": 0, "epochs": 30, "stop_early": False},
}


def spectrogram(wav):
    """Return the log spectrogram of the first second, as [129 frequencies, 63 frames]."""
    with wave.open(io.BytesIO(wav)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(8000)), dtype=torch.int16).float()
    samples = functional.pad(samples / samples.abs().max(), (0, 8000 - len(samples)))
    spectrum = torch.stft(samples, 256, 128, window=torch.hann_window(256), return_complex=True)
    return torch.log1p(10 * spectrum.abs())


class SpokenDigits(Dataset):
    def __init__(self, rows, shift=0):
        self.spectrograms = [spectrogram(row["audio"]) for row in rows]
        self.labels = [row["label"] for row in rows]
        self.shift = shift  # the largest random delay, in frames

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        delay = torch.randint(self.shift + 1, ()).item()
        return self.spectrograms[index].roll(delay, dims=1), self.labels[index]


def load_data(path):
    rows = pq.read_table(path).to_pylist()
    test = [row for row in rows if row["take"] < 5]
    validation = [row for row in rows if 5 <= row["take"] < 10]
    train = [row for row in rows if row["take"] >= 10]
    return {
        "train": DataLoader(SpokenDigits(train, shift=8), batch_size=32, shuffle=True),
        "validation": DataLoader(SpokenDigits(validation), batch_size=32),
        "test": DataLoader(SpokenDigits(test), batch_size=32),
    }


def conv(inputs, outputs, kernel, stride=1):
    layer = nn.Conv1d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm1d(outputs), nn.ReLU())


class Residual(nn.Sequential):
    """Adds to its input, so that later layers can work with whichever option came before."""

    def forward(self, x):
        return x + super().forward(x)


def network(width=48):
    """Return convolutions over time, which take the frequencies as their channels."""
    layers = [conv(129, width, 1)]
    for _ in range(3):
        layers.append(nn.MaxPool1d(2))
        for _ in range(2):
            options = {f"k{size}": Residual(conv(width, width, size)) for size in (3, 5, 9)}
            layers.append(raynas.Choice(options, skip=nn.Identity()))  # the search picks one
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(width, 10))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search for a network that hears digits.")
    parser.add_argument("data", help="the Parquet file")
    parser.add_argument("out", help="a new folder for the run")
    args = parser.parse_args()
    result = raynas.search(network, load_data(args.data), task=TASK, out=args.out, **SETTINGS)
    for found in result.front:
        print(f"{found.score:.1%} with {found.macs:,} MACs: {found.architecture}")
    print(f"Test accuracy of the best: {result.test_score:.1%}")
