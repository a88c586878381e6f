"""Compiled and captured options, racing, and batches that fit the memory."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from test_scorer import one_norm_twice
from torch import nn
from toys import Tangle, cells, chain, draw, layer, supernet_of

import raynas
from raynas import Choice
from raynas.data.splits import TRAIN, VALIDATION
from raynas.discriminator.labels import label_paths
from raynas.engine import memory
from raynas.engine.acceleration import fusion_pays
from raynas.engine.pooling_gradient import pooling_gradient
from raynas.engine.racing import racing_pays, run_race
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.inputs.spaces import build_supernet
from raynas.scores import CHECKPOINTS

CPU = torch.device("cpu")
on_gpu = partial(pytest.param, marks=pytest.mark.gpu)


class Peeking(nn.Module):
    """Branches on its input's values, which can be neither compiled nor captured."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(x) if x.abs().sum().item() > 0 else x


def small(channels, classes, *more):
    first = nn.Sequential(nn.Conv2d(channels, 4, 3, bias=False), nn.BatchNorm2d(4))
    return nn.Sequential(first, layer(4), *more, nn.Flatten(), nn.Linear(144, classes))


def peeking(channels, classes):
    return small(channels, classes, Choice(peek=Peeking(), skip=nn.Identity()))


@pytest.fixture
def quick_compiler(monkeypatch):
    """Traces the forward and backward passes as the real one does, but generates no code."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def train_and_score(supernet, digits, device, precision="fp32", **speed):
    supernet, device = copy.deepcopy(supernet), torch.device(device)
    paths = draw(supernet.space, 3) * 2
    settings = TrainingSettings(precision=precision, learning_rate=0.01, micro_batch=32, **speed)
    trainer = Trainer(supernet, digits.split(TRAIN), settings, 0, device)
    trainer.train(paths, together=2)
    images = digits.split(TRAIN)[:32], digits.split(VALIDATION)[:64]
    settings = ScoringSettings(precision=precision, block=32, **speed)
    scorer = Scorer(supernet, *images, settings, device)
    outputs = [scorer.outputs(path).numpy(force=True) for path in paths]
    notes = trainer.speedups.notes + scorer.speedups.notes
    return trainer.state() | {"outputs": np.array(outputs)}, notes


def assert_near(actual, expected, tolerance):
    for name, array in expected.items():
        error = np.linalg.norm((actual[name] - array).ravel())
        assert error <= tolerance * (np.linalg.norm(array.ravel()) + 0.1), name


@pytest.mark.parametrize(
    ("space", "device", "speed"),
    [
        (small, "cpu", {"fuse": True}),
        on_gpu(small, "cuda", {"graphs": True}),
        on_gpu(cells, "cuda", {"graphs": True}),
        on_gpu(small, "cuda", {"graphs": True, "fuse": True}),
    ],
)
def test_weights_momentum_and_outputs_are_those_of_eager_runs(
    request, digits, space, device, speed
):
    if device == "cpu":
        request.getfixturevalue("quick_compiler")
    supernet = supernet_of(space)
    actual, notes = train_and_score(supernet, digits, device, **speed)
    assert not notes
    expected, _ = train_and_score(supernet, digits, device)
    assert_near(actual, expected, 1e-4 if device == "cpu" else 1e-2)  # a GPU multiplies in TF32


@pytest.mark.parametrize(
    ("space", "device", "speed", "note"),
    [
        (peeking, "cpu", {"fuse": True}, "network.2.options.0 cannot be compiled"),
        (one_norm_twice, "cpu", {"fuse": True}, "runs a layer twice"),
        (Tangle, "cpu", {"fuse": True}, "runs a layer twice"),
        (small, "cpu", {"graphs": True}, "need a GPU"),
        on_gpu(peeking, "cuda", {"graphs": True}, "network.2.options.0 cannot be captured"),
    ],
)
def test_what_cannot_be_sped_up_still_runs_and_says_so(
    quick_compiler, digits, space, device, speed, note
):
    supernet = supernet_of(space)
    actual, notes = train_and_score(supernet, digits, device, **speed)
    assert len(notes) == 2 and all(note in text for text in notes)
    assert_near(actual, train_and_score(supernet, digits, device)[0], 1e-2)


@pytest.mark.parametrize("name", ["shufflenetv2+", "mobilenetv2", "mobilenetv2+", "nasbench201"])
def test_the_fast_paths_match_plain_torch_on_the_built_in_spaces(digits, name):
    scale = {"depth": 1} if name == "nasbench201" else {"multiplier": 0.25}
    supernet = build_supernet(name, scale, (1, 8, 8), 10, 0)
    [path], images = draw(supernet.space, 1, seed=1), digits.split(TRAIN)[:32]
    for module in supernet.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    plain, fast = supernet.extract(path).double(), supernet.extract(path)
    optimiser = torch.optim.SGD(plain.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    inputs = torch.tensor(images.pixels).permute(0, 3, 1, 2).double() / 255
    expected = plain(inputs)
    nn.functional.cross_entropy(expected, torch.tensor(images.labels)).backward()
    optimiser.step()

    settings = TrainingSettings(epochs=1, shift=0, label_smoothing=0, clip=1e9, precision="fp32")
    (trainer := Trainer(fast, images, settings, 0, CPU)).fit()
    state = trainer.state()
    momentum = {n: optimiser.state[p].get("momentum_buffer") for n, p in plain.named_parameters()}
    pairs = [(state[f"momentum:{n}"], m.numpy()) for n, m in momentum.items() if m is not None]
    ours, theirs = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)
    scorer = Scorer(supernet, images, images, ScoringSettings(precision="fp32"), CPU)
    assert (scorer.outputs(path) - expected).norm() < 1e-3 * expected.norm()


def test_a_bf16_step_stays_within_rounding_of_an_fp32_one(digits):
    supernet = supernet_of(small)
    half, full = (train_and_score(supernet, digits, "cpu", p)[0] for p in ("bf16", "fp32"))
    assert_near(half, full, 0.15)
    assert not np.array_equal(half["outputs"], full["outputs"])


def test_fusion_must_repay_itself():
    supernet = build_supernet("shufflenetv2", {"multiplier": 0.1}, (3, 8, 8), 10, 0)
    imagenet, cifar = 6000 * 2000 * 320e6, 900 * 1500 * 100e6  # paths x images x MACs
    assert fusion_pays(supernet, imagenet, "cuda")
    assert not fusion_pays(supernet, cifar, "cuda") and not fusion_pays(supernet, imagenet, "cpu")


def test_a_batch_that_does_not_fit_is_taken_in_parts_with_the_same_gradient(digits, monkeypatch):
    def dense(channels, classes):
        hidden = Choice(tanh=nn.Tanh(), relu=nn.ReLU())
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 500), hidden, nn.Linear(500, classes))

    def trained(supernet):
        settings = TrainingSettings(precision="fp32")
        trainer = Trainer(copy.deepcopy(supernet), digits.split(TRAIN), settings, 0, CPU)
        trainer.train([(0,), (1,)])
        return trainer

    whole = trained(supernet := supernet_of(dense))
    per_image = 4 * (64 + 500)  # the inputs of the two linear layers
    monkeypatch.setattr(memory, "free_bytes", lambda device: 20 * per_image / 0.6)
    parts = trained(supernet)
    assert (whole.micro_batch, parts.micro_batch) == (64, 16)
    assert_near(parts.state(), whole.state(), 1e-5)
    monkeypatch.setattr(memory, "free_bytes", lambda device: per_image)
    with pytest.raises(raynas.RaynasError, match="two examples do not fit"):
        trained(supernet)


def test_racing_saves_images_and_keeps_the_labels_in_any_order(digits):
    supernet = supernet_of(partial(chain, depth=5))
    paths = draw(supernet.space, 200)
    Trainer(supernet, digits.split(TRAIN), TrainingSettings(epochs=1), 0, CPU).train(paths[:19])
    images = digits.split(TRAIN)[:50], digits.images.sample(800, np.random.default_rng(0))
    scorer = Scorer(supernet, *images, ScoringSettings(block=100), CPU)
    rounds = []

    def evaluate(some, race):
        rounds.append((race, scores := scorer.score(some, race)))
        return list(scores)

    full, raced = scorer.score(paths), run_race(paths, paths, np.zeros(200), 0.5, evaluate)
    assert racing_pays(supernet.space, paths[:30]) and not racing_pays(supernet.space, paths)
    race, second = rounds[1]
    assert [scorer.score([path], race)[0] for path in paths[-20:]] == second[-20:]
    assert (
        sum(len(score.running) for _, scores in rounds for score in scores)
        < 0.9 * CHECKPOINTS * 200
    )
    for short, long in zip(raced, full, strict=True):
        assert short.running == long.running[: len(short.running)]
    labels = [
        label_paths(*np.array([(s.merit, s.loss, 0) for s in scores]).T, 0.5, 1)
        for scores in (full, raced)
    ]
    assert np.mean(labels[0] == labels[1]) >= 0.97


@pytest.mark.parametrize("padding", [[0], [1, 0], [1, 1]])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_repaired_pooling_gradient_is_autograd_s_and_keeps_the_layout(padding, layout):
    x = torch.randn(2, 3, 7, 8).contiguous(memory_format=layout).requires_grad_()
    options = [3, 3], [2, 2], padding, True, False, None
    pooled = nn.functional.avg_pool2d(x, *options)
    [expected] = torch.autograd.grad(pooled, x, gradient := torch.randn_like(pooled))
    found = pooling_gradient(gradient, x.detach(), *options)
    torch.testing.assert_close(found, expected)
    assert found.stride() == x.stride()
