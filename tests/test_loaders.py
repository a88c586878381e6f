"""A user's own data sets and loaders, as training and scoring see them."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from raynas import RaynasError
from raynas.data.augmentation import Augmentation
from raynas.data.loaders import Loaders
from raynas.data.splits import TRAIN, VALIDATION

CPU = torch.device("cpu")
HELD_OUT = torch.zeros(6, 3), torch.zeros(6)


class Noisy(Dataset):
    """Each example is a draw from three generators, with its row as the target."""

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]), row


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (Noisy()[row] for row in torch.randperm(24).tolist())


def batches_of(train, seed=0):
    loaders = Loaders({"train": train, "validation": HELD_OUT})
    return loaders.split(TRAIN).batches(loaders.batch or 4, Augmentation(), seed, CPU)


def rows_in(batches, steps):
    return torch.cat([batches.get(step).target for step in steps]).tolist()


@pytest.mark.parametrize(
    "make",
    [
        Noisy,
        lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(Noisy(), 4, num_workers=1),
        lambda: DataLoader(NoisyStream(), 4),
        lambda: DataLoader(Noisy(), batch_sampler=np.arange(24).reshape(6, 4).tolist()),
    ],
)
def test_a_batch_follows_from_its_step_with_new_random_transforms_in_each_epoch(make):
    state = random.getstate()
    straight, resumed = batches_of(make()), batches_of(make())
    shares = [straight.get(step) for step in range(12)]
    for step in (8, 9, 3):
        torch.testing.assert_close(resumed.get(step), shares[step])
    assert sorted(rows_in(straight, range(6))) == list(range(24))
    assert len(torch.cat([share.inputs for share in shares]).unique()) == 3 * 48
    halves = [resumed.get(5, rank, 2) for rank in (0, 1)]
    assert sorted(torch.cat([half.target for half in halves])) == sorted(shares[5].target)
    assert halves[0].total == 4 and random.getstate() == state


def test_a_sampler_is_honoured_in_training_and_in_validation():
    dataset, parts = Noisy(), (range(16), range(16, 24))
    train, held_out = (DataLoader(dataset, 4, sampler=SubsetRandomSampler(rows)) for rows in parts)
    assert sorted(rows_in(batches_of(train), range(4))) == list(parts[0])
    validation = Loaders({"train": train, "val": held_out}).split(VALIDATION)
    assert validation.labels.tolist() == list(parts[1])
    weighted = WeightedRandomSampler([1, 3] + [0] * 22, 4000)
    rows = rows_in(batches_of(DataLoader(dataset, 8, sampler=weighted)), range(500))
    assert set(rows) == {0, 1} and np.mean(rows) == pytest.approx(0.75, abs=0.03)


def test_a_sample_is_fixed_and_keeps_the_user_s_collation():
    def padded(examples):
        tokens, labels = zip(*examples, strict=True)
        return {"tokens": pad_sequence(tokens, batch_first=True), "labels": torch.tensor(labels)}

    texts = [(torch.ones(row + 1, dtype=torch.int32), row) for row in range(20)]
    data = {"train": DataLoader(texts[10:], 2, collate_fn=padded), "validation": Noisy()}
    loaders, rng = Loaders(data), np.random.default_rng(0)
    for block in loaders.split(TRAIN).sample(6, rng).blocks(3, CPU):
        assert block.inputs().shape == (3, block.target.max() + 1)
    fixed = loaders.split(VALIDATION).sample(8, rng)
    assert torch.equal(*(torch.cat([b.inputs() for b in fixed.blocks(n, CPU)]) for n in (3, 8)))


def test_changed_data_has_another_fingerprint():
    def fingerprint(train):
        return Loaders({"train": train, "validation": Noisy()}).fingerprint()

    x, y = torch.rand(8, 3), torch.arange(8)
    assert (
        fingerprint((x, y)) == fingerprint(TensorDataset(x.clone(), y)) != fingerprint((2 * x, y))
    )
    assert fingerprint((x, y)) != fingerprint((x, y.roll(1)))


SHARED = Noisy()


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield 0.0, 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": Noisy()}, 'needs both "train" and "validation"'),
        ({"train": Noisy(), "validaton": Noisy()}, "did you mean 'validation'"),
        ({"train": SHARED, "validation": Subset(SHARED, [1, 2])}, "share 2 examples"),
        ({"train": iter([HELD_OUT]), "validation": HELD_OUT}, "can be read only once"),
        ({"train": [], "validation": HELD_OUT}, "train data is empty"),
        ({"train": HELD_OUT[0], "validation": HELD_OUT}, "is a Tensor, not a Dataset"),
        ({"train": Endless(), "validation": HELD_OUT}, "more than 50 batches"),
        ({"train": Noisy(), "validation": [{"a": 1.0, "b": 2.0}]}, "must be its target"),
        ({"train": Noisy(), "validation": [("text", 1)]}, "give the loader a collate_fn"),
        (
            {"train": Noisy(), "validation": [(torch.ones(n), 1) for n in (1, 2)]},
            "validation data raised",
        ),
    ],
)
def test_data_that_cannot_serve_is_refused(data, message, monkeypatch):
    monkeypatch.setattr("raynas.data.loaders._MOST_BATCHES", 50)
    with pytest.raises(RaynasError, match=message):
        Loaders(data).describe()
