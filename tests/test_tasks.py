"""Losses and metrics of any kind, and the forms of batches and outputs."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn.metrics import average_precision_score, f1_score, jaccard_score, roc_auc_score
from torch import nn
from torch.nn import functional
from toys import score_of

from raynas import RaynasError, Task
from raynas.data.batch_forms import input_and_target
from raynas.engine.optimiser import Optimiser, OptimiserSettings
from raynas.supernet.inputs import Example, call
from raynas.tasks import tallies
from raynas.tasks.images import Multilabel, Segmentation


def streamed(task, output, target, block):
    blocks = zip(output.split(block), target.split(block), strict=True)
    return task.judge(blocks, len(target))[0]


@pytest.mark.parametrize("block", [1, 7, 100])
@pytest.mark.parametrize(
    "metric",
    [
        torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        lambda logits, labels: f1_score(labels, logits.argmax(1), average="macro"),
    ],
    ids=["torchmetrics", "function"],
)
def test_a_metric_that_is_no_mean_is_exact_in_blocks_of_any_size(metric, block):
    logits, labels = torch.randn(100, 3), torch.randint(3, (100,))
    score = streamed(Task(functional.cross_entropy, metric, mode="max"), logits, labels, block)
    assert score.merit == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))
    assert score.loss == pytest.approx(functional.cross_entropy(logits, labels).item())
    assert len(score.running) == 8


@pytest.mark.parametrize(
    "metric",
    [torchmetrics.MeanAbsoluteError(), functional.l1_loss, lambda x, y: (x - y).abs()],
    ids=["torchmetrics", "one value", "a value for each"],
)
def test_a_standard_error_is_the_spread_of_repeated_scores(metric):
    task = Task(functional.mse_loss, metric, mode="min")
    scores = [streamed(task, 50 * torch.randn(200), torch.zeros(200), 64) for _ in range(150)]
    merits, errors = np.array([score[:2] for score in scores]).T
    assert merits.mean() == pytest.approx(-50 * math.sqrt(2 / math.pi), rel=0.02)
    assert errors.mean() == pytest.approx(merits.std(), rel=0.2)


def test_a_metric_that_fails_on_an_eighth_or_has_few_examples_still_scores():
    task = Task(functional.mse_loss, lambda x, y: roc_auc_score(y, x), mode="max")
    outputs, labels = torch.randn(40), (torch.arange(40) % 20 == 0).float()
    assert streamed(task, outputs, labels, 20).merit == pytest.approx(
        roc_auc_score(labels, outputs)
    )
    few = streamed(Task(functional.l1_loss), torch.tensor([1.0, 2, 6]), torch.zeros(3), 2)
    assert few.merit == pytest.approx(-3) and few.standard_error > 0


def test_outputs_that_would_fill_the_memory_are_judged_in_parts(monkeypatch):
    monkeypatch.setattr(tallies, "_MOST_KEPT_BYTES", 100)
    sizes, outputs = [], torch.randn(400)

    def metric(output, target):
        sizes.append(len(output))
        return output.mean()

    score = streamed(Task(functional.l1_loss, metric, mode="max"), outputs, outputs, 10)
    assert max(sizes) <= 20 and score.merit == pytest.approx(outputs.mean().item(), abs=1e-6)


def test_a_metric_has_a_name_and_a_direction():
    def about(*arguments, **options):
        metric = Task(functional.l1_loss, *arguments, **options).metric
        return metric.name, metric.mode, metric.is_accuracy

    assert about() == ("l1_loss", "min", False)
    assert about(torchmetrics.MeanAbsoluteError()) == ("mean_absolute_error", "min", False)
    assert about(torchmetrics.Accuracy("multiclass", num_classes=3)) == ("accuracy", "max", True)
    assert about(lambda x, y: 0, mode="max", name="PSNR") == ("PSNR", "max", False)
    with pytest.raises(RaynasError, match='give the task mode="min" or mode="max"'):
        about(functional.mse_loss)
    with pytest.raises(RaynasError, match=r"is a class; pass MSELoss\(\)"):
        Task(nn.MSELoss)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loss",
    [
        functional.l1_loss,
        lambda x, y: (x - y).abs().mean(),
        lambda x, y: functional.l1_loss(x.squeeze(1), y),
        lambda x, y: functional.l1_loss(x, y.unsqueeze(1)),
        lambda x, y: functional.l1_loss(x, y.view_as(x)),
    ],
)
def test_a_column_of_outputs_is_never_broadcast_against_a_row_of_targets(loss):
    target = torch.arange(5.0)
    assert Task(loss).loss(target[:, None] + 1, target) == 1


@pytest.mark.parametrize(
    "loss", [functional.cross_entropy, lambda x, y: functional.cross_entropy(x.logits, y)]
)
def test_a_loss_gets_a_hugging_face_output_or_its_logits_as_it_needs(loss):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    logits, labels = torch.randn(5, 3), torch.arange(5) % 3
    output = outputs.SequenceClassifierOutput(logits=logits, hidden_states=(torch.zeros(5, 2),))
    assert score_of(Task(loss), output, labels).loss == pytest.approx(
        functional.cross_entropy(logits, labels).item()
    )


def test_a_loss_may_call_view_on_channels_last_maps():
    maps = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert Task(lambda x, y: x.view(-1).sum()).loss(maps, None) == pytest.approx(maps.sum())


def test_mean_average_precision_and_mean_iou_are_scikit_learn_s():
    logits, tags = torch.randn(90, 4).round(), (torch.rand(90, 4) < 0.3).float()
    assert streamed(Multilabel(), logits, tags, 32).merit == pytest.approx(
        average_precision_score(tags, logits)
    )
    logits, masks = (
        torch.randn(20, 3, 5, 5),
        torch.tensor([0, 1, 2, 255])[torch.randint(4, (20, 5, 5))],
    )
    known = masks != 255
    expected = jaccard_score(masks[known], logits.argmax(1)[known], average="macro")
    assert streamed(Segmentation(), logits, masks, 6).merit == pytest.approx(expected)


class TwoInputs(nn.Module):
    def forward(self, tokens, mask=None):
        return tokens * mask


class OneDict(nn.Module):
    def forward(self, batch):
        return batch["tokens"] * batch["mask"]


A, B, Y = torch.tensor([2, 3]), torch.tensor([5, 7]), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("batch", "network", "expected"),
    [
        ([A, Y], nn.Identity(), A),
        ([A, B, Y], TwoInputs(), A * B),
        ([[A, B], Y], TwoInputs(), A * B),
        ({"mask": B, "tokens": A, "labels": Y, "row": Y, "name": ["a", "b"]}, TwoInputs(), A * B),
        ({"tokens": A, "mask": B, "label": Y}, OneDict(), A * B),
        ({"image": A.numpy(), "target": Y, "file": ["a", "b"]}, nn.Identity(), A),
    ],
)
def test_a_batch_reaches_the_network_as_its_forward_takes_it(batch, network, expected):
    inputs, target = input_and_target(batch)
    assert torch.equal(call(network, inputs), expected) and torch.equal(target, Y)
    assert call(network, Example.of(inputs).blank(3)).shape == (3,)


def test_adamw_with_groups_is_torch_s():
    names = "network.stem.weight", "network.body.1.options.2.0.weight", "network.head.bias"
    own, other = ({name: nn.Parameter(torch.ones(3, 2)) for name in names} for _ in range(2))
    groups = (
        '[{"match": "body.1.0.*", "learning_rate": 0.1}, {"match": "stem", "weight_decay": 0.5}]'
    )
    optimiser = Optimiser(own, OptimiserSettings(optimiser="adamw", clip=None, groups=groups))
    changes = {"weight_decay": 0.5}, {"lr": 0.1}, {}
    reference = torch.optim.AdamW(
        [{"params": [other[n]], **c} for n, c in zip(names, changes, strict=True)]
    )
    for gradient in torch.randn(5, 3, 2):
        optimiser.step({name: gradient.clone() for name in names}, 1e-3)
        for weight in other.values():
            weight.grad = gradient
        reference.step()
    torch.testing.assert_close(own, other)
