"""`Dim` and the sliced layers: costs, limits, training and scoring."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from families import SmallResNet, UNet, assert_close, awake, counted_macs
from torch import nn
from toys import SHAPE, calibrate, draw, predict, scoring_sets

import raynas
from raynas import Choice, Dim, RaynasError, Supernet, sliced
from raynas.discriminator.ordered import OrderedShrinker
from raynas.engine import frozen
from raynas.engine.depthwise import Depthwise
from raynas.engine.latency import LatencyTable
from raynas.engine.runtimes import LatencySettings
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.request.settings import parse_settings
from raynas.scores import Score
from raynas.space.ladder import Ladder
from raynas.space.limits import Feasible, Limits
from raynas.space.space import as_paths
from raynas.supernet.inputs import Example

CPU = torch.device("cpu")


class Mixed(nn.Module):
    """Operations, widths and kernel sizes together, with a concatenation and flattening."""

    def __init__(self, channels=1, classes=10):
        super().__init__()
        width, side, inner = Dim(4, 8, 12), Dim(2, 6, key="side"), Dim(8, 16)
        self.stem = nn.Sequential(
            sliced.Conv2d(channels, width, Dim(3, 5), 2, "same"),
            sliced.BatchNorm2d(width),
            nn.ReLU(),
        )
        self.middle = Choice(
            skip=nn.Identity(),
            inverted=nn.Sequential(
                sliced.Conv2d(width, inner, 1),
                sliced.Conv2d(inner, 2 * inner, Dim(1, 3, 5), padding=2, groups=inner),
                sliced.Conv2d(2 * inner, width, 1),
            ),
        )
        self.side, self.norm = sliced.Conv2d(width, side, 1), sliced.BatchNorm2d(width + side)
        self.head = sliced.Linear((width + side) * 16, classes)

    def forward(self, x):
        x = self.middle(self.stem(x))
        return self.head(self.norm(torch.cat([x, self.side(x)], 1)).flatten(1))


def all_paths(space):
    return sorted(set(as_paths(space.diagram.walk(np.array(list(np.ndindex(*space.sizes))))[0])))


def elastic_toy(side=8):
    x = torch.rand(4, 1, side, side)
    return Supernet(raynas.elastic(awake(SmallResNet(), x), x), (1, side, side))


def test_every_path_equals_its_plain_network_and_costs_what_that_does():
    supernet, x = Supernet(Mixed(), SHAPE).eval(), torch.rand(3, *SHAPE)
    space = supernet.space
    assert [choice.name for choice in space.choices] == [
        *("stem.0.out_channels", "stem.0.kernel_size", "middle"),
        *("middle.options.1.0.out_channels", "middle.options.1.1.kernel_size", "side"),
    ]
    paths = all_paths(space)
    assert len(paths) == space.size == 3 * 2 * (1 + 2 * 3) * 2
    for path in paths:
        supernet.select(path)
        network = supernet.extract(path)
        assert {type(m).__module__.split(".")[0] for m in network.network.children()} == {"torch"}
        assert type(network.network.side) is nn.Conv2d
        assert_close(network(x), supernet(x))
        params = sum(weight.numel() for weight in network.parameters())
        assert space.cost(path) == {"macs": counted_macs(network, x), "params": params}


def test_a_smaller_kernel_is_the_centre_of_the_largest():
    supernet = Supernet(sliced.Conv2d(1, 2, Dim(3, 7), padding="same", dilation=2), SHAPE)
    conv = supernet.extract((0,)).network
    assert (conv.kernel_size, conv.padding) == ((3, 3), (2, 2))
    assert torch.equal(conv.weight, supernet.state_dict()["network.weight"][..., 2:5, 2:5])


class Attention(nn.Module):
    def __init__(self, mix=lambda q, k, v: (q @ k.mT).softmax(-1) @ v):
        super().__init__()
        keys, values = Dim(4, 8, 12), Dim(6, 10)
        self.q, self.k, self.v = (sliced.Linear(8, width) for width in (keys, keys, values))
        self.out, self.mix = sliced.Linear(values, 2), mix

    def forward(self, x):
        return self.out(self.mix(self.q(x), self.k(x), self.v(x)))


def test_products_of_activations_are_counted_too():
    x = torch.rand(1, 5, 8)
    supernet = Supernet(Attention(), Example.of(x))
    for path in all_paths(supernet.space):
        assert supernet.space.cost(path)["macs"] == counted_macs(supernet.extract(path), x)


def test_limits_hold_and_every_path_within_them_can_be_had():
    space, rng = Supernet(Mixed(), SHAPE).space, np.random.default_rng(0)
    paths = all_paths(space)
    costs = space.costs(paths)
    assert (Feasible(space).smallest == costs.min(0)).all()
    assert (Feasible(space).largest == costs.max(0)).all()
    for macs, params in itertools.product(*np.quantile(costs, [0.1, 0.5, 1], axis=0).T):
        feasible = Feasible(space, Limits(macs=macs, params=params))
        within = {p for p, cost in zip(paths, costs, strict=True) if (cost <= (macs, params)).all()}
        assert set(as_paths(feasible.sample(200, rng))) <= within
        assert set(feasible.unseen(1000, rng, ())) == within and feasible.count == len(within)


@pytest.mark.parametrize("share", ["25%", " 25 %", "25.0%", "25,0 %"])
def test_a_limit_may_be_a_share_of_the_largest_path(share):
    space = elastic_toy().space
    limits = parse_settings({"data": "digits", "limits": {"macs": share, "params": "2k"}}).limits
    assert limits.model_dump(mode="json") == {"macs": "25%", "params": 2000, "latency": None}
    assert Feasible(space, limits).bounds.tolist() == [space.cost(space.widest)["macs"] / 4, 2000]


@pytest.mark.parametrize("share", ["0%", "150%", "-5%", "%", "half"])
def test_other_shares_are_refused(share):
    with pytest.raises(RaynasError, match=r"limits\.macs"):
        parse_settings({"data": "digits", "limits": {"macs": share}})


def test_a_ladder_draws_paths_just_within_each_budget():
    space = elastic_toy(32).space
    ladder = Ladder(space, Limits(macs="50%"), "macs", 3)
    top = space.cost(space.widest)["macs"] / 2
    assert ladder.budgets[:, 0].tolist() == [top, top / 2, top / 4]
    bands = np.arange(300) % 3
    shares = space.costs(ladder.at(bands, np.random.default_rng(0)))[:, 0] * 2**bands / top
    assert shares.max() <= 1 and np.median(shares) > 0.8
    assert len(Ladder(space, Limits(macs="50%"), None, 3).budgets) == 1


def test_the_discriminator_finds_which_widths_matter_and_shrinks_every_budget_towards_them():
    space, rng = elastic_toy(32).space, np.random.default_rng(0)
    settings = parse_settings({"data": "digits", "limits.macs": "50%", "elastic.budgets": 2})
    alike = {choice.name: [0.03] * (len(choice.options) - 1) for choice in space.choices}
    ladder = Ladder(space, settings.limits, "macs", 2)
    shrinker = OrderedShrinker(space, replace(settings.rule, damage=alike))
    harm = np.array([0.2, 0.1, 3, 3, 0.1, 0.1, 0.1])  # the first block and its width matter

    def damage(paths):
        return (1 - paths.clip(0) / (space.sizes - 1)) ** 2 @ harm

    before = shrinker.members
    for step in range(3):
        paths = space.rows(ladder.unseen(60, rng, ()))
        scores = [Score(0.5, 0, 1, divergence=x) for x in damage(paths)]
        stage = shrinker.shrink(step, dict(zip(as_paths(paths), scores, strict=True)))
        ladder = ladder.shrunk_to(shrinker.members, 0.1)
    for old, new, bounds in zip(
        np.split(before, 2), np.split(shrinker.members, 2), ladder.budgets, strict=True
    ):
        assert damage(new).mean() < damage(old).mean() / 3 and (space.costs(new) <= bounds).all()
    assert stage["shrank"] and stage["share"] < 0.3

    known = {
        c.name: [x / 20] * (len(c.options) - 1) for c, x in zip(space.choices, harm, strict=True)
    }
    unlabelled = OrderedShrinker(space, replace(settings.rule, damage=known))
    assert damage(unlabelled.members).mean() < damage(before).mean() / 2


def test_scores_can_raise_a_resolution_that_the_guesses_had_lowered():
    space, rng = elastic_toy(32).space, np.random.default_rng(0)
    settings = parse_settings({"data": "digits", "limits.macs": "50%", "elastic.budgets": 1})
    guesses = {choice.name: [0.05] * (len(choice.options) - 1) for choice in space.choices}
    rule = replace(settings.rule, damage=guesses | {"resolution": [0.002] * 5})
    shrinker, ladder = OrderedShrinker(space, rule), Ladder(space, settings.limits, "macs", 1)
    before = np.median(shrinker.members[:, 0])
    for step in range(3):
        paths = ladder.shrunk_to(shrinker.members, 0).unseen(30, rng, ())
        shrinker.shrink(step, {x: Score(0.5, 0, 1, divergence=6 - x[0]) for x in paths})
    assert before < np.median(shrinker.members[:, 0]) == 5


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_a_step_moves_only_the_path_s_slices_and_as_the_plain_network_would(digits, optimiser):
    settings = TrainingSettings(optimiser=optimiser, precision="fp32", schedule="constant")
    supernet = Supernet(Mixed(), SHAPE)
    space = supernet.space
    narrow = (0, 0, 1, 0, 1, 0)
    alone = Trainer(supernet.extract(narrow), digits.split(0), settings, 0, CPU)
    trainer = Trainer(supernet, digits.split(0), settings, 0, CPU)
    trainer.train([narrow] * 2)
    alone.fit_until(2)
    for name in ("network.head.weight", "network.stem.0.weight"):
        own, other = (n.get_parameter(name) for n in (supernet.extract(narrow), alone.network))
        torch.testing.assert_close(own, other, atol=1e-5, rtol=1e-3)

    trainer.train([space.widest])  # every entry now has momentum
    before = copy.deepcopy(dict(supernet.named_parameters()))
    trainer.train([narrow])
    moved = {name: int((x != before[name]).sum()) for name, x in supernet.named_parameters()}
    assert 0.95 < sum(moved.values()) / space.cost(narrow)["params"] <= 1
    head = supernet.state_dict()["network.head.weight"] != before["network.head.weight"]
    assert head.any(0).view(18, 16).any(1).nonzero().flatten().tolist() == [0, 1, 2, 3, 12, 13]


class Leaking(nn.Module):
    """Leaves a tensor for later, beside the one that it returns."""

    def __init__(self):
        super().__init__()
        self.choice = Choice(a=nn.Conv2d(10, 10, 1), b=nn.Tanh())

    def forward(self, x, left):
        left.append(x.cos())
        return self.choice(x)


class Skipping(nn.Module):
    """A U-Net, whose skip connections reach across stages, and then blocks with side effects."""

    def __init__(self):
        super().__init__()
        self.body = raynas.elastic(UNet(1, 10, (16, 16, 16)), torch.rand(2, *SHAPE))
        self.last = nn.ModuleList([Leaking(), Leaking()])

    def forward(self, x):
        x, left = self.body(x), []
        for block in self.last:
            x = block(x, left)
        return (x + sum(left)).mean((2, 3))


SPACES = {"mixed": lambda: Supernet(Mixed(), SHAPE), "elastic": elastic_toy}
SPACES["timm"] = lambda: Supernet(
    raynas.elastic(
        timm.create_model("test_efficientnet", in_chans=1, num_classes=10), torch.rand(2, *SHAPE)
    ),
    SHAPE,
)
SPACES["skipping"] = lambda: Supernet(Skipping(), SHAPE)


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("name", SPACES)
def test_scores_with_folding_and_shared_prefixes_are_those_of_the_plain_networks(
    digits, name, onednn, monkeypatch
):
    if not onednn:  # as on a GPU
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    supernet, (calibration, validation) = SPACES[name](), scoring_sets(digits, 50, 60)
    space = supernet.space
    family = space.mutate(space.rows([space.widest] * 24), np.random.default_rng(0))
    paths = sorted({*as_paths(family), *draw(space, 6)})
    settings = ScoringSettings(precision="fp32", block=25)
    scores = Scorer(supernet, calibration, validation, settings, CPU).score(paths)
    for path, score in zip(paths, scores, strict=True):
        calibrate(network := supernet.extract(path), calibration)
        loss = nn.functional.cross_entropy(
            predict(network, validation, 60), torch.tensor(validation.labels)
        )
        assert score.loss == pytest.approx(loss.item(), rel=1e-4)


def test_any_module_has_its_norms_folded_its_prefixes_shared_and_fast_depthwise_gradients(
    digits, monkeypatch
):
    supernet, calls = elastic_toy(), []
    space, widest = supernet.space, supernet.space.widest
    run = frozen.Frozen.__call__
    monkeypatch.setattr(frozen.Frozen, "__call__", lambda *x: calls.append("fold") or run(*x))
    scorer = Scorer(supernet, *scoring_sets(digits, 50, 60), ScoringSettings(), CPU)
    scorer.score([(*widest[:-1], option) for option in range(space.sizes[-1])])
    assert len(calls) == 7 + space.sizes[-1]  # only the last convolution runs for every path

    apply = Depthwise.apply
    monkeypatch.setattr(Depthwise, "apply", lambda *x: calls.append("depthwise") or apply(*x))
    Trainer(supernet, digits.split(0), TrainingSettings(), 0, CPU).train([widest])
    assert calls.count("depthwise") == 2


def test_a_latency_table_prices_widths_and_is_stored_whole(steady_latency):
    supernet = elastic_toy(32)
    table = LatencyTable.measure(supernet, LatencySettings())
    space = LatencyTable.model_validate_json(table.as_bytes()).priced(supernet)
    feasible = Feasible(space, Limits(latency="70%"))
    assert 0 < feasible.smallest[2] < feasible.bounds[2] < feasible.largest[2]
    assert (space.costs(feasible.sample(50, np.random.default_rng(0))) <= feasible.bounds).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dim(), "positive whole numbers"),
        (lambda: Dim([8, 16]), "positive whole numbers"),
        (lambda: Dim(8, 16) * 0.5, "positive whole number"),
        (lambda: sliced.Conv2d(1, 4, Dim(2, 4), padding="same"), "must be odd"),
        (lambda: sliced.Conv2d(1, 4, Dim(3, 5)), 'padding="same"'),
        (lambda: sliced.Conv2d(Dim(4, 8), 8, 3, groups=2), "whole groups"),
        (
            lambda: Supernet(
                nn.Sequential(sliced.Conv2d(1, Dim(4, 8), 3), nn.Conv2d(8, 2, 1)), SHAPE
            ),
            "below their largest values, the network fails",
        ),
        (lambda: Supernet(sliced.Conv2d(1, Dim(4, 8), 3), SHAPE), "output's shape changes"),
        (
            lambda: Supernet(
                Attention(lambda q, k, v: (q[..., 1:] @ k[..., 1:].mT) @ v),
                Example.of(torch.rand(1, 5, 8)),
            ),
            "not proportional to its Dims",
        ),
        (lambda: raynas.dry_run(Mixed, "digits", method="darts"), "cannot mix the values of a Dim"),
    ],
)
def test_mistakes_are_refused_by_name(build, message):
    with pytest.raises(RaynasError, match=message):
        build()
