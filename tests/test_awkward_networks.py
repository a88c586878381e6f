"""Networks with computed weights, squeezes or frozen parts go through the whole engine."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch
from ray import cloudpickle
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import SHAPE, calibrate, cells, draw, predict, supernet_of

from raynas import Cell, Choice, Supernet
from raynas.cluster.shipping import serialise
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.runtimes import LatencySettings, one_pass, time_passes
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.exports.formats import as_program, as_tensors
from raynas.supernet.derived_weights import copy_network
from raynas.supernet.probe import meter

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")

CPU = torch.device("cpu")
WRAPPERS = {
    "weight hook": nn.utils.weight_norm,
    "spectral hook": nn.utils.spectral_norm,
    "weight parametrization": parametrizations.weight_norm,
    "spectral parametrization": parametrizations.spectral_norm,
    "pruning": lambda layer, name="weight": prune.l1_unstructured(layer, name, 0.3),
}


def normed(wrap):
    def conv(channels, stride=1):
        return wrap(nn.Conv2d(channels, 4, 3, padding=1))

    return nn.Sequential(
        nn.Sequential(conv(1), nn.BatchNorm2d(4), nn.ReLU()),
        Choice(conv=conv(4), skip=nn.Identity()),
        Cell(nx.DiGraph([(0, 1)]), {"conv": conv}),
        nn.Flatten(),
        wrap(nn.Linear(256, 10)),
    )


class Squeezing(nn.Module):
    def __init__(self, squeeze):
        super().__init__()
        self.body = Choice(k1=nn.Conv2d(1, 4, 1), k3=nn.Conv2d(1, 4, 3, padding=1))
        self.pool, self.squeeze = nn.AdaptiveAvgPool2d(1), squeeze
        self.scale = nn.Parameter(torch.ones(1, 4, 1, 1))
        self.head = nn.Sequential(nn.BatchNorm1d(4), Choice(a=nn.Linear(4, 10), b=nn.Linear(4, 10)))

    def forward(self, x):
        x = self.squeeze(self.pool(self.body(x))) @ self.scale.squeeze().diag()
        return self.head(x).log_softmax(1)


class Measuring(Squeezing):
    """Only the strict tracer can export `len(x)`."""

    def forward(self, x):
        return self.head(self.pool(self.body(x)).squeeze()).view(len(x), -1)


NETWORKS = {name: lambda wrap=wrap: normed(wrap) for name, wrap in WRAPPERS.items()} | {
    "squeeze": lambda: Squeezing(lambda x: x.squeeze()),
    "squeeze with the batch second": lambda: Squeezing(lambda x: torch.squeeze(x[None])),
    "squeeze and len": lambda: Measuring(None),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_ships_trains_scores_and_exports(name, digits):
    supernet = cloudpickle.loads(serialise(Supernet(NETWORKS[name](), SHAPE)))
    assert supernet.output_shape == (10,)
    paths, before = draw(supernet.space, 2), copy.deepcopy(supernet.state_dict())
    trainer = Trainer(supernet, digits.split(TRAIN), TrainingSettings(batch=16), 0, CPU)
    trainer.train(paths * 4)
    for key, weight in supernet.network[-1:].named_parameters() if name in WRAPPERS else ():
        assert not torch.equal(weight, before[f"network.{key}"])
    supernet = cloudpickle.loads(serialise(copy.deepcopy(supernet)))

    calibration, validation = digits.split(TRAIN)[:32], digits.split(VALIDATION)[:9]
    settings = ScoringSettings(block=4, precision="fp32")  # the last block is a single image
    scorer = Scorer(supernet, calibration, validation, settings, CPU)
    assert scorer.score(paths) == scorer.score(paths[::-1])[::-1]
    network = supernet.extract(paths[0]).eval()
    calibrate(network, calibration)
    expected = predict(network, validation, 4)
    torch.testing.assert_close(scorer.outputs(paths[0]), expected, atol=1e-4, rtol=1e-4)

    images = torch.rand(3, *SHAPE)
    for write in (as_program, as_tensors):
        _, exported = write(network, {"shape": SHAPE}, lambda: supernet.extract(paths[0]).eval())
        for count in (1, 3):
            torch.testing.assert_close(exported(images[:count]), network(images)[:count])


@pytest.mark.parametrize("name", WRAPPERS)
def test_computed_weights_keep_their_keys_outputs_and_updates(name):
    plain = normed(WRAPPERS[name])
    plain(images := torch.rand(3, *SHAPE))
    supernet = Supernet(copy_network(plain), SHAPE)
    assert list(supernet.network.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(supernet(images), plain(images))
    torch.testing.assert_close(supernet.network.state_dict(), plain.state_dict())
    plain.load_state_dict(supernet.network.state_dict())


class Reading(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm

    def forward(self, x):
        return self.lstm(x[:, 0])[0][:, -1]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_recurrent_layer_with_computed_weights_is_copied_after_a_step(name):
    lstm = WRAPPERS[name](nn.LSTM(8, 10, batch_first=True), "weight_hh_l0")
    supernet, images = Supernet(Choice(lstm=Reading(lstm)), SHAPE), torch.rand(2, *SHAPE)
    supernet(images).sum().backward()
    torch.optim.SGD(supernet.parameters(), 1).step()
    for twin in (copy.deepcopy(supernet), cloudpickle.loads(serialise(supernet))):
        torch.testing.assert_close(twin.eval()(images), supernet.eval()(images))


def test_a_squeezing_network_is_timed_on_one_image(monkeypatch):
    monkeypatch.setattr("raynas.engine.runtimes._SECONDS", 0)
    supernet = Supernet(NETWORKS["squeeze"](), SHAPE)
    spent, output = meter(supernet.network, torch.rand(1, *SHAPE), lambda: 0)
    assert (len(spent), output.shape) == (5, (1, 10))
    run = one_pass(supernet.extract((0, 0)), supernet.example, LatencySettings())
    assert np.all(time_passes([run], LatencySettings()) > 0)


def test_each_module_keeps_its_own_mode():
    def evaluating(network):
        return [type(module) for module in network.modules() if not module.training]

    cell = Cell(nx.DiGraph([(0, 1)]), {"norm": lambda c, s: nn.BatchNorm2d(c).eval()})
    network = nn.Sequential(nn.BatchNorm2d(1).eval(), nn.Dropout(), cell)
    supernet = Supernet(network, SHAPE)
    meter(network, torch.rand(1, *SHAPE), lambda: 0)
    assert evaluating(supernet) == evaluating(supernet.extract((0,))) == [nn.BatchNorm2d] * 2
    supernet = supernet_of(cells)
    extracted = supernet.extract((1, 1, 1), copy.deepcopy(supernet).eval())
    assert not any(module.training for module in extracted.modules())
