"""What the recipes are made of: optimisers, frozen statistics, probes, mirrors and the clock."""

import copy

import numpy as np
import pytest
import timm
import torch
from families import SmallResNet
from torch import nn
from torch.nn import functional

from raynas.data.images import Images
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.calibration import absorb_statistics
from raynas.engine.linear_probe import _RIDGES, _standardised, fit_head, held_out_error
from raynas.engine.mirroring import mirrors_are_alike
from raynas.engine.optimiser import Optimiser, OptimiserSettings
from raynas.engine.standalone import Judge
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.pipeline.stages.pretrained import _chosen
from raynas.scores import Score
from raynas.searchers.judging import soundest
from raynas.tasks.classification import Classification

CPU = torch.device("cpu")


def with_statistics(network):
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.running_mean, norm.running_var, norm.weight.data):
                tensor.uniform_(0.5, 1.5)
    return network


@pytest.mark.parametrize("shape", [(8, 6, 3, 3), (40, 6, 1, 1)])
def test_muon_steps_along_the_gradient_s_singular_vectors_and_skips_a_nan(shape):
    weight, gradient = nn.Parameter(torch.zeros(shape)), torch.randn(shape)
    optimiser = Optimiser({"w": weight}, OptimiserSettings(optimiser="muon", weight_decay=0))
    optimiser.step({"w": gradient}, 1.0)
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    along = (
        -left.T
        @ weight.detach().flatten(1)
        @ right.T
        / (0.32 * max(left.shape + right.shape) ** 0.5)
    )
    assert torch.allclose(along, torch.eye(len(along)), atol=0.35)
    before = copy.deepcopy([weight.data, optimiser.buffers["momentum:w"]])
    optimiser.step({"w": gradient * torch.nan}, 1.0)
    assert all(map(torch.equal, before, [weight.data, optimiser.buffers["momentum:w"]]))


def test_a_relative_rate_follows_the_first_weights_also_after_a_resume():
    settings = OptimiserSettings(optimiser="adam", weight_decay=0, relative=True, clip=None)
    weights = {
        name: nn.Parameter(torch.full((2, 2), x)) for name, x in {"a": 0.1, "b": 0.4}.items()
    }
    gradients = {name: -torch.ones(2, 2) for name in weights}
    (first := Optimiser(weights, settings)).step(gradients, 0.1)
    resumed = Optimiser(weights, settings)
    for name, tensor in first.buffers.items():
        resumed.buffers[name].copy_(tensor)
    resumed.step(gradients, 0.1)
    assert [x[0, 0].item() for x in weights.values()] == pytest.approx([0.3, 1.2])


@pytest.mark.parametrize(
    "build",
    [SmallResNet, lambda: timm.create_model("test_efficientnet", in_chans=1, num_classes=10)],
)
def test_frozen_norms_train_as_plain_evaluation_mode_does(build, digits):
    ours, train = with_statistics(build()), digits.split(TRAIN)
    plain = copy.deepcopy(ours).eval()
    recipe = {"schedule": "constant", "nesterov": False, "weight_decay": 0, "clip": None}
    settings = TrainingSettings(**recipe, freeze_norms=True, freeze=0.1, precision="fp32")
    Trainer(ours, train, settings, 0, CPU).fit_until(1)
    batch = train.batches(settings.batch, settings, 0, CPU).get(0)
    functional.cross_entropy(plain(batch.inputs), batch.target, label_smoothing=0.1).backward()
    frozen = 0
    for own, other in zip(ours.parameters(), plain.parameters(), strict=True):
        frozen += own.numel() * (not own.requires_grad)
        step = settings.learning_rate * other.grad * own.requires_grad
        assert torch.allclose(own, other - step, atol=1e-4)
    assert 0 < frozen <= 0.1 * sum(weight.numel() for weight in ours.parameters())
    assert all(map(torch.equal, ours.buffers(), plain.buffers()))


def test_absorbed_statistics_keep_the_outputs_and_survive_calibration(digits):
    network, images = with_statistics(SmallResNet()).eval(), digits.split(TRAIN)[:64]
    judge, x = Judge(Classification(), images, 64, CPU), next(images.blocks(64, CPU)).inputs()
    before, spoilt = network(x), copy.deepcopy(network)
    absorb_statistics(network, x)
    for calibrated in (network, spoilt):
        judge.calibrate(calibrated)
    assert torch.allclose(network(x), before, atol=1e-3)
    assert not torch.allclose(spoilt(x), before, atol=1e-1)


def test_the_probe_s_error_is_that_of_leaving_each_example_out():
    features, labels = torch.randn(30, 12), torch.arange(30) % 3
    features[:, :3] += 2 * functional.one_hot(labels)
    x = _standardised(features)[0].double()
    y, errors = functional.one_hot(labels).double(), []
    for ridge in _RIDGES:
        error = 0
        for row in range(30):
            own, targets = x[torch.arange(30) != row], y[torch.arange(30) != row]
            centred = own - own.mean(0)
            gram = centred.T @ centred + 12 * ridge * torch.eye(12)
            fitted = (x[row] - own.mean(0)) @ torch.linalg.solve(gram, centred.T @ targets)
            error += (fitted + targets.mean(0) - y[row]).square().sum().item()
        errors.append(error / (y - y.mean(0)).square().sum().item())
    assert held_out_error(features, labels) == pytest.approx(min(errors), rel=1e-4)


def test_a_fitted_head_classifies_features_of_any_scale():
    labels, head = torch.arange(90) % 3, nn.Linear(8, 3)
    features = 500 + 40 * (torch.randn(90, 8) + 5 * functional.one_hot(labels, 8))
    fit_head(head, features, lambda logits: functional.cross_entropy(logits, labels))
    assert (head(features).argmax(1) == labels).float().mean() > 0.95


@pytest.mark.parametrize(
    ("places", "trained", "alike"),
    [
        ([[(row, 0), (row, 7)] for row in range(8)], True, True),
        ([[(row, 0), (row, 7)] for row in range(8)], False, False),
        ([[(0, 0)], [(0, 7)], *([(row, 0), (row, 7)] for row in range(1, 8))], True, False),
    ],
    ids=["symmetric", "nothing learned", "two classes are mirror images"],
)
def test_mirror_images_are_allowed_only_where_they_do_no_harm(places, trained, alike):
    """A class is a bright pixel at one of its places."""
    rng, labels = np.random.default_rng(0), np.arange(900) % len(places)
    pixels = rng.integers(100, size=(900, 8, 8, 1), dtype=np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[tuple(rng.choice(places[label]))] = 255
    images, network = (
        Images(pixels, labels),
        nn.Sequential(nn.Flatten(), nn.Linear(64, len(places))),
    )
    settings = TrainingSettings(epochs=10, shift=0, learning_rate=0.5 if trained else 1e-9)
    Trainer(network, images[:700], settings, 0, CPU).fit()
    judge = Judge(Classification(), images[:8], 64, CPU)
    assert mirrors_are_alike(network, judge, images[700:]) == alike


@pytest.mark.parametrize("epochs", [1, 50])
def test_a_schedule_follows_the_clock_whatever_its_epochs(epochs, digits, monkeypatch):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    trainer = Trainer(network, digits.split(VALIDATION), TrainingSettings(epochs=epochs), 0, CPU)
    rates, step = [], trainer._optimiser.step
    monkeypatch.setattr(trainer._optimiser, "step", lambda *x: rates.append(x[1]) or step(*x))
    monkeypatch.setattr("time.monotonic", lambda: trainer.step / 2)
    trainer.fit_before(30)
    assert trainer.step == 60
    assert rates[30] == pytest.approx(0.025) and rates[-1] < 1e-3


def test_the_loss_decides_among_scores_that_are_within_noise():
    assert soundest([Score(0.9, 0.02, 0.5), Score(0.89, 0.02, 0.4), Score(0.8, 0.02, 0.1)]) == 1


@pytest.mark.parametrize(("second", "place"), [(0.84, 0), (0.9, 1)])
def test_the_first_recipe_gives_way_only_to_a_clearly_better_one(second, place):
    assert _chosen([Score(0.8, 0.02, 0.6), Score(second, 0.02, 0.4)]) == place
