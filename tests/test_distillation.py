"""What a teacher gives for a training batch, and how often it runs."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from raynas.data.augmentation import Augmentation, as_input
from raynas.data.loaders import Loaders
from raynas.data.splits import TRAIN
from raynas.engine.distillation import Teacher
from raynas.supernet.inputs import Example

CPU = torch.device("cpu")


def taught(network, train):
    batches = train.batches(8, Augmentation(), 0, CPU)
    teacher = Teacher(network, Example.of(batches.get(0).inputs), "fp32", CPU)
    return teacher, batches


def test_with_classes_it_gives_its_output_for_the_unchanged_image(digits, monkeypatch):
    network, train = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), digits.split(TRAIN)
    teacher, batches = taught(network, train)
    assert teacher.rehearse(train, batches.get(0)) > 0
    teacher, batches = taught(network, train)
    lessons = teacher.lessons(train, batches.get(0))
    monkeypatch.setattr(Teacher, "__call__", None)  # it need not run again
    for share in (batches.get(3), batches.get(400, 1, 2)):
        expected = network(as_input(torch.tensor(train.pixels[share.rows])))
        torch.testing.assert_close(lessons(share), expected)


def padded(rows):
    inputs = pad_sequence([x for x, _ in rows], batch_first=True)
    return inputs, torch.tensor([label for _, label in rows])


def mixed_up(rows):
    inputs, labels = padded(rows)
    share = torch.rand(())
    return inputs.lerp(inputs.flip(0), share), labels.float().lerp(labels.flip(0).float(), share)


@pytest.mark.parametrize(
    ("lengths", "collate"), [([5] * 90, padded), (range(1, 91), padded), ([5] * 90, mixed_up)]
)
def test_with_loaders_each_lesson_belongs_to_its_input(lengths, collate):
    rows = [(torch.randn(length), index % 3) for index, length in enumerate(lengths)]
    loader = DataLoader(rows, 8, shuffle=True, collate_fn=collate)
    train = Loaders({"train": loader, "validation": [rows[0]] * 8}, None).split(TRAIN)
    teacher, batches = taught(nn.Tanh(), train)
    lessons = teacher.lessons(train, batches.get(0))
    for share in map(batches.get, (1, 7, 30)):
        torch.testing.assert_close(lessons(share), share.inputs.tanh())
