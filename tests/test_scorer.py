import copy
import math
from itertools import product

import pytest
import torch
from torch import nn
from toys import (
    Tangle,
    Viewing,
    calibrate,
    cells,
    chain,
    draw,
    layer,
    predict,
    score_of,
    supernet_of,
)

from raynas import Choice, RaynasError
from raynas.data.augmentation import as_input
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.calibration import moments
from raynas.engine.device import autocast
from raynas.engine.kernels import faster_kernels
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.supernet.overrides import overridden
from raynas.tasks.classification import Classification

CPU = torch.device("cpu")


def in_place(channels, classes):
    """Options that overwrite their input, and batch norms of unusual kinds."""

    class NormAndAct(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    def choice():
        return Choice(a=nn.LeakyReLU(0.3, inplace=True), b=nn.SiLU(inplace=True), c=NormAndAct(4))

    return nn.Sequential(
        nn.Conv2d(channels, 4, 3),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        *[choice() for _ in range(3)],
        nn.Flatten(),
        nn.Linear(144, classes),
        nn.BatchNorm1d(classes),
    )


def one_norm_twice(channels, classes):
    norm = nn.BatchNorm2d(4)
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3),
        norm,
        layer(4),
        layer(4),
        norm,
        nn.Flatten(),
        nn.Linear(144, classes),
    )


@pytest.fixture
def images(digits):
    return digits.split(TRAIN)[:60], digits.split(VALIDATION)[:50]


def scorer_of(supernet, images, **settings):
    return Scorer(supernet, *images, ScoringSettings(**settings), CPU)


def calibrated_by_hand(module, images):
    """Statistics from one training-mode pass, with the biased variance that such a pass uses."""
    twin, seen = copy.deepcopy(module).eval(), {}
    for name, norm in twin.named_modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            calls = seen[name] = []
            norm.train().register_forward_pre_hook(lambda _, x, c=calls: c.append(x[0].clone()))
    twin(images)
    for name, calls in seen.items():
        channels = torch.stack([x.detach().transpose(0, 1).flatten(1) for x in calls])
        module.get_submodule(name).running_mean = channels.mean(2).mean(0)
        module.get_submodule(name).running_var = channels.var(2, correction=0).mean(0)
    return module.eval()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_statistics_do_not_leak_between_paths(images, precision):
    supernet = supernet_of(chain)
    before = copy.deepcopy(supernet.state_dict())
    scorer, (a, b) = scorer_of(supernet, images, precision=precision), draw(supernet.space, 2)
    first, other, again = (scorer.score([path]) for path in (a, b, a))
    assert first == again != other
    assert all(torch.equal(before[name], x) for name, x in supernet.state_dict().items())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("space", [chain, cells, Tangle, in_place, Viewing, one_norm_twice])
def test_scores_are_equal_in_any_order_chunk_and_cache_size(images, space, precision):
    supernet = supernet_of(space)
    paths = draw(supernet.space, 16)
    scorer = scorer_of(supernet, images, precision=precision, block=20)
    together = scorer.score(paths)
    assert scorer.score(paths[::-1]) == together[::-1]
    assert scorer.score(paths[:5]) + scorer.score(paths[5:]) == together
    uncached = scorer_of(supernet, images, precision=precision, block=20, cache_mb=0)
    assert [uncached.score([path])[0] for path in paths] == uncached.score(paths) == together


@pytest.mark.parametrize("space", [chain, cells, Tangle, in_place, Viewing, one_norm_twice])
def test_a_path_scores_as_a_stand_alone_copy_calibrated_on_the_same_images(images, space):
    supernet = supernet_of(space)
    scorer = scorer_of(supernet, images, precision="fp32", block=20)
    calibration, validation = (as_input(torch.tensor(part.pixels)) for part in images)
    for path in draw(supernet.space, 6):
        module = calibrated_by_hand(supernet.extract(path), calibration)
        torch.testing.assert_close(scorer.outputs(path), module(validation), atol=1e-3, rtol=1e-3)
        for name, statistic in calibrate(alone := supernet.extract(path), images[0]).items():
            torch.testing.assert_close(statistic, module.state_dict()[name], atol=1e-4, rtol=1e-3)
        logits = predict(alone, images[1], 20)
        torch.testing.assert_close(logits, module(validation), atol=1e-3, rtol=1e-3)


def test_bf16_stays_near_fp32_on_a_trained_supernet(digits, images):
    supernet = supernet_of(chain)
    paths = draw(supernet.space, 38)
    Trainer(supernet, digits.split(TRAIN), TrainingSettings(epochs=2), 0, CPU).train(paths)
    full, half = (
        scorer_of(supernet, images, precision=p).outputs(paths[0]) for p in ("fp32", "bf16")
    )
    assert 0 < (full - half).abs().max() < 0.03 * full.abs().max()


@pytest.mark.parametrize(("cache_mb", "runs"), [(1024, [1, 3, 9, 27]), (0, [81] * 4)])
def test_each_shared_prefix_runs_once_if_it_fits(images, cache_mb, runs):
    supernet, calls = supernet_of(chain), []
    for depth in range(4):
        supernet.network[depth].register_forward_hook(lambda *_, d=depth: calls.append(d))
    scorer_of(supernet, images, cache_mb=cache_mb).score(draw(supernet.space, 81))
    assert [calls.count(depth) / 2 for depth in range(4)] == runs  # calibration and one block


def test_out_of_memory_shrinks_the_cache_and_changes_no_score(images):
    supernet, failures = supernet_of(chain), []

    def exhausted(*_):
        if failures and failures.pop():
            raise torch.OutOfMemoryError

    supernet.network[-1].register_forward_hook(exhausted)
    scorer, paths = scorer_of(supernet, images), draw(supernet.space, 10)
    expected = scorer.score(paths)
    failures += [True, False, False, True, False, False, False]
    assert scorer.score(paths) == expected and not failures
    failures += [True] * 20
    with pytest.raises(RaynasError, match="one path does not fit"):
        scorer.score(paths)


@pytest.mark.parametrize("shape", [(6, 3, 5, 7), (8, 16, 4, 4), (4, 300, 2, 2), (9, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_are_exact_far_from_zero(shape, dtype):
    x = (torch.randn(shape) + 20).to(dtype)
    for layout in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
        variance, mean = torch.var_mean(x.float().transpose(0, 1).flatten(1), 1, correction=0)
        torch.testing.assert_close(moments(layout), (mean, variance), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 2), (3, 2), (5, 8)])
@pytest.mark.parametrize("stride", [1, 2])
def test_fast_kernels_give_the_same_values_and_gradients(size, stride):
    layers = [
        nn.Conv2d(4, 4, k, stride, p, groups=g) for k, p, g in [(5, 2, 4), (7, 3, 1), (4, 2, 1)]
    ]
    layers += [nn.AvgPool2d(3, stride, 1, count_include_pad=padding) for padding in (False, True)]
    for module in layers:
        x = torch.randn(2, 4, *size, requires_grad=True)
        inputs, expected = [x, *module.parameters()], module(x)
        with overridden(faster_kernels(module)):
            actual = module(x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("size", [(2, 2), (3, 3), (4, 4), (7, 10), (12, 12)])
def test_depthwise_gradients_are_those_of_the_plain_convolution(size, precision):
    for kernel, stride, bias in product((3, 5, 7), (1, 2), (False, True)):
        conv = nn.Conv2d(20, 20, kernel, stride, kernel // 2, groups=20, bias=bias)
        x = torch.randn(3, 20, *size).to(memory_format=torch.channels_last).requires_grad_()
        with overridden(faster_kernels(conv)), autocast(CPU, precision):
            actual = conv(x)
        inputs, weights = [x, *conv.parameters()], torch.randn(actual.shape)
        found = ((y, *torch.autograd.grad((y * weights).sum(), inputs)) for y in (actual, conv(x)))
        for fast, plain in zip(*found, strict=True):
            assert (fast - plain).norm() < (1e-2 if precision == "bf16" else 1e-5) * plain.norm()


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 2), (4, 5)])
def test_small_maps_in_bf16_have_the_plain_convolution_s_gradients(size):
    shapes = [(3, 1), (1, 0), ((3, 1), (1, 0)), (4, 2), (7, 3)]
    for (kernel, padding), stride, bias in product(shapes, (1, 2, (2, 1)), (False, True)):
        conv = nn.Conv2d(6, 48, kernel, stride, padding, bias=bias)
        x = torch.randn(3, 6, *size, requires_grad=True)
        with overridden(faster_kernels(conv)), autocast(CPU, "bf16"):
            actual = conv(x)
        assert "Convolution" not in actual.grad_fn.name()
        inputs, weights = [x, *conv.parameters()], torch.randn(actual.shape)
        found = ((y, *torch.autograd.grad((y * weights).sum(), inputs)) for y in (actual, conv(x)))
        for fast, plain in zip(*found, strict=True):
            assert (fast - plain).norm() < 2e-2 * plain.norm()


def test_the_metric_by_hand():
    logits = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    score = score_of(Classification(), logits, torch.tensor([0, 0, 1, 0]))
    loss = (3 * math.log(1 + 1 / math.e) + math.log(1 + math.e)) / 4
    assert score[:3] == pytest.approx((0.75, math.sqrt(0.75 * 0.25 / 4), loss))
    assert score_of(Classification(), logits * math.nan, torch.tensor([0] * 4))[:3] == (
        -math.inf,
        0,
        math.inf,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("space", [chain, cells, Tangle])
def test_cuda_trains_and_scores_as_the_cpu_does(digits, images, space):
    supernet, cuda = supernet_of(space), torch.device("cuda")
    paths = draw(supernet.space, 19)
    Trainer(supernet, digits.split(TRAIN), TrainingSettings(epochs=1), 0, cuda).train(paths)
    settings = ScoringSettings(precision="fp32")
    on_gpu, on_cpu = (Scorer(supernet, *images, settings, d).outputs(paths[0]) for d in (cuda, CPU))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=0.02, rtol=0.02)
