"""Search for a small network that tells what a bank's customer is asking about.

    python examples/text.py data/ runs/banking

The folder holds banking77_train.parquet and banking77_test.parquet, with the columns `text` and
`label`. The data is BANKING77, by Iñigo Casanueva et al. at PolyAI (2020, CC BY 4.0).
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import MulticlassAccuracy

import raynas

WORDS, LONGEST, INTENTS = 1500, 32, 77
PADDING, UNKNOWN = 0, 1
TASK = raynas.Task(functional.cross_entropy, MulticlassAccuracy(INTENTS, average="micro"))
SETTINGS = {
    "training": {"epochs": 12, "learning_rate": 0.01},
    "shrinking": {"stages": 2, "paths": 16},
    "search": {"evaluations": 40, "population": 10},
    "confirm": {"trainings": 4, "random": 0, "epochs": 6},
}


def words_of(row):
    return re.findall(r"\w+|\S", row["text"].lower())[:LONGEST]


def collate(examples):
    texts, labels = zip(*examples, strict=True)
    tokens = pad_sequence(texts, batch_first=True, padding_value=PADDING)
    # The network gets every entry but "labels" as a keyword argument.
    return {"tokens": tokens, "mask": tokens != PADDING, "labels": torch.tensor(labels)}


def load_data(folder):
    rows = pq.read_table(Path(folder, "banking77_train.parquet")).to_pylist()
    test = pq.read_table(Path(folder, "banking77_test.parquet")).to_pylist()
    train, validation = random_split(rows, [0.9, 0.1], torch.Generator().manual_seed(0))
    common = Counter(word for row in train for word in words_of(row)).most_common(WORDS - 2)
    vocabulary = {word: number for number, (word, _) in enumerate(common, start=2)}
    intents = sorted({row["label"] for row in rows})

    def encode(row):
        tokens = [vocabulary.get(word, UNKNOWN) for word in words_of(row)]
        return torch.tensor(tokens), intents.index(row["label"])

    def loader(split, shuffle=False):
        return DataLoader([encode(row) for row in split], 64, shuffle, collate_fn=collate)

    return {"train": loader(train, True), "validation": loader(validation), "test": loader(test)}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = nn.MultiheadAttention(width, num_heads=2, batch_first=True)

    def forward(self, x, mask):
        return x + self.heads(x, x, x, key_padding_mask=~mask, need_weights=False)[0]


class Convolution(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.conv = nn.Conv1d(width, width, kernel, padding=kernel // 2)

    def forward(self, x, mask):
        return x + self.conv((x * mask[..., None]).mT).relu().mT


class Skip(nn.Module):
    def forward(self, x, mask):
        return x


class Classifier(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.layers = nn.ModuleList(
            raynas.Choice(  # the search picks one option for each layer
                attention=Attention(width),
                convolution=Convolution(width, 3),
                dense=Convolution(width, 1),
                skip=Skip(),
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.2), nn.Linear(width, INTENTS))

    def forward(self, tokens, mask):
        x = self.embedding(tokens)  # [texts, words, width]
        for layer in self.layers:
            x = layer(x, mask)
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search for a network that sorts questions.")
    parser.add_argument("data", help="the folder with the two Parquet files")
    parser.add_argument("out", help="a new folder for the run")
    args = parser.parse_args()
    result = raynas.search(Classifier, load_data(args.data), task=TASK, out=args.out, **SETTINGS)
    for found in result.front:
        print(f"{found.score:.1%} with {found.macs:,} MACs: {found.architecture}")
    print(f"Test accuracy of the best: {result.test_score:.1%}")
