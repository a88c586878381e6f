"""Latency and users' own objectives."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from toys import SMALL, chain, draw, rows_of, supernet_of

import raynas
from raynas import Choice, RaynasError
from raynas.cli import main
from raynas.engine import latency, runtimes
from raynas.engine.latency import LatencyTable
from raynas.engine.runtimes import LatencySettings
from raynas.request.settings import parse_settings
from raynas.space.limits import Limits
from raynas.store.run import Run


class Pause(nn.Module):
    """Moves a mock clock, so that timings are exact."""

    now, slowness = 0, 1

    def __init__(self, milliseconds):
        super().__init__()
        self.milliseconds = milliseconds

    def forward(self, x):
        Pause.now += int(self.milliseconds * Pause.slowness * 1e6)
        return x


def paused(channels, classes):
    inner = Choice(short=Pause(2), long=Pause(4))
    outer = Choice(plain=Pause(1), deep=nn.Sequential(Pause(8), inner))
    return nn.Sequential(Pause(16), outer, *chain(channels, classes, depth=2))


@pytest.fixture
def clock(monkeypatch):
    for module in (latency, runtimes):
        monkeypatch.setattr(module, "clock", lambda device: Pause.now)
    monkeypatch.setattr(runtimes, "_MOST_ROUNDS", 3)


def test_a_path_s_latency_is_the_sum_of_its_options_and_the_check_ignores_load(clock, monkeypatch):
    supernet = supernet_of(paused)
    fingerprint, table = supernet.fingerprint(), LatencyTable.measure(supernet, LatencySettings())
    assert table.milliseconds["1=deep > 1.options.1.1=long"] == pytest.approx(4)
    supernet.space = space = table.priced(supernet)
    assert supernet.fingerprint() == fingerprint
    paths = draw(space, 27)
    expected = [{(0, -1): 17, (1, 0): 26, (1, 1): 28}[path[:2]] for path in paths]
    assert space.columns(paths)["latency"] == pytest.approx(expected)
    monkeypatch.setattr(Pause, "slowness", 3)
    assert table.check(supernet, list(map(space.architecture, paths))) == pytest.approx(expected)


def test_a_network_is_timed_with_warm_caches_though_others_run_between(clock):
    history = [None] * 3

    def run(name):
        Pause.now += 10**6 * (4 - history[-3:].count(name))
        history.append(name)

    passes = [lambda: run("a"), lambda: run("b")]
    assert runtimes.time_passes(passes, LatencySettings()).tolist() == [1, 1]


@pytest.mark.parametrize("text", ["2.5", "2.5ms", "2.5 MS", "2500us", "2500\u00b5s", ".0025s"])
def test_latency_limits_take_units(text):
    assert Limits(latency=text).latency == 2.5


def test_a_finalist_that_is_timed_over_the_limit_gives_way(cluster, clock, tmp_path, monkeypatch):
    def check(self, supernet, architectures):  # the table is right, but for one option
        return [17 if "k3" not in found.values() else 21 for found in architectures]

    monkeypatch.setattr(LatencyTable, "check", check)
    changes = {"limits": {"latency": "20ms"}, "objectives": ["params"], "method": "spos"}
    result = raynas.search(paused, "digits", out=tmp_path, **SMALL | changes)
    assert set(result.evaluations["latency"].to_pylist()) == {17}
    assert 21 in result.run.manifest.timings.values()
    assert {(n.latency, n.measured_latency) for n in raynas.load(tmp_path).front} == {(17, 17)}
    with pytest.raises(RaynasError, match=r"latency=5ms is below .* 17ms to 28ms"):
        raynas.search(paused, "digits", out=tmp_path / "new", limits={"latency": 5})


def test_a_table_from_another_machine_prices_a_search(cluster, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["raynas", "latency", *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()

    monkeypatch.setattr(runtimes, "_SECONDS", 0)
    file = tmp_path / "phone.json"
    command("--space=toys:chain", "--shape=1x8x8", "--classes=10", "--out", file)
    table = json.loads(file.read_text())
    assert table["milliseconds"]["1=k5"] > table["milliseconds"]["1=skip"] >= 0
    times = {name: 3 if name.endswith("skip") else 1 for name in table["milliseconds"]}
    file.write_text(json.dumps(table | {"machine": "a phone", "milliseconds": times}), "utf-16")
    settings = SMALL | {"latency": {"table": str(file)}, "objectives": ["latency"]}
    result = raynas.search(chain, "digits", out=tmp_path / "run", limits={"latency": 9}, **settings)
    for row in result.evaluations.to_pylist():
        assert row["latency"] == 5 + 2 * row["architecture"].count("skip") <= 9
    assert result.best.measured_latency is None
    command("--check", tmp_path / "run")
    assert f"{result.best.latency:.3g} ms by the run's table" in capsys.readouterr().out

    with pytest.raises(RaynasError, match=r"another space.* 1x8x8 and 10 outputs"):
        raynas.search(chain, "digits", out=tmp_path / "new", scale={"depth": 3}, **settings)
    del times["2=k3"]
    file.write_text(json.dumps(table | {"milliseconds": times}))
    with pytest.raises(RaynasError, match="lacks '2=k3'"):
        raynas.search(chain, "digits", out=tmp_path / "new", **settings)


def test_own_objectives_on_arrays_streamed_and_resumed(cluster, digits, tmp_path):
    def threes_missed(logits, labels):
        return (logits.argmax(1)[labels == 3] != 3).float().mean()

    def response(module, architecture):
        return module(torch.full((1, 1, 8, 8), 0.5))[0, 0].item() + len(architecture)

    data = {"source": (digits.images.pixels, digits.images.labels), "stream": True}
    changes = {"objectives": [threes_missed, response], "scoring": {"precision": "fp32"}}
    result = raynas.search(chain, data, out=tmp_path, **SMALL | changes)
    front = pq.read_table(tmp_path / "front.parquet")
    points = np.column_stack(
        [-front["accuracy"].to_numpy(), front["threes_missed"], front["response"]]
    )
    assert len(points) > 1 and not any((points < point).all(1).any() for point in points)
    for network in result.front:
        expected = response(network.module(), network.architecture)
        assert network.objectives["response"] == pytest.approx(expected, abs=1e-3)

    Run.open(tmp_path).commit(statistics=None)
    with pytest.raises(RaynasError, match="threes_missed has no import path"):
        raynas.resume(tmp_path, data=data["source"])
    with pytest.raises(RaynasError, match="pass them again"):
        raynas.resume(tmp_path, objectives=changes["objectives"])
    resumed = raynas.resume(tmp_path, data=data["source"], objectives=changes["objectives"])
    assert rows_of(resumed) == rows_of(result)


def macs(params):
    return params


def failing(params):
    return params / 0


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (macs, "'macs' is taken"),
        (lambda modul: 0, "takes 'modul'.* did you mean 'module'"),
        (failing, "failing failed with ZeroDivisionError"),
        ("nowhere.py:cost", "cannot import the objective"),
    ],
)
def test_a_bad_objective_is_explained_before_training(tmp_path, objective, message):
    with pytest.raises(RaynasError, match=message):
        raynas.search(chain, "digits", out=tmp_path, objectives=[objective])
    assert not list(tmp_path.iterdir())


def test_an_objective_is_stored_by_its_import_path():
    settings = parse_settings({"data": "digits", "objectives": [failing]})
    assert settings.user_objectives == {"failing": f"{__file__}:failing"}
