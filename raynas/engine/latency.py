"""Timing each option of a space on a device, so that a path's latency is a sum."""

import json
import math
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import scipy
import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from torch import nn

from raynas.errors import RaynasError
from raynas.schema import Section, explain
from raynas.seeds import stream
from raynas.space.diagram import ALWAYS
from raynas.space.limits import Feasible
from raynas.space.space import LATENCY, Architecture, Space, as_paths
from raynas.supernet.inputs import call
from raynas.supernet.probe import FIXED, meter, scope_names, torch_threads
from raynas.supernet.supernet import Supernet
from raynas.trees import to_device

_REFERENCES, _FITTED = 8, 32  # whole networks
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.5, 7, 100  # of one set of timings
_QUANTILE = 0.25  # other programs only ever add time


class LatencySettings(Section):
    table: str | None = None
    """A file from `raynas latency`, run on the target machine. Default: measure on this one."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where latency is measured: `cpu` or `cuda`."""
    threads: PositiveInt = 1
    """The CPU threads that it is measured with."""
    batch: PositiveInt = 1
    """The images in the timed pass."""


class LatencyTable(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1] = 1
    machine: str = "unknown"
    settings: LatencySettings = LatencySettings()
    space_fingerprint: str
    milliseconds: dict[str, NonNegativeFloat]  # of the fixed part, and each option or kind of work
    references: list[tuple[Architecture, PositiveFloat]] = []  # whole networks, timed with them

    @classmethod
    def measure(cls, supernet: Supernet, settings: LatencySettings) -> Self:
        """Return a table. Options are timed in place, and whole networks then set the scale."""
        if supernet.work:
            return cls._fit(supernet, settings)
        with _bench(supernet, settings) as inputs:
            network = supernet.network.to(settings.device)
            try:
                rounds = [
                    meter(network, inputs, lambda: _clock(settings.device))[0] for _ in _rounds()
                ]
            finally:
                supernet.cpu()
        table = cls(
            machine=_machine(settings),
            settings=settings,
            space_fingerprint=supernet.fingerprint(),
            milliseconds={
                name: _typical([spent[scope] for spent in rounds])
                for scope, name in scope_names(network, rounds[0]).items()
            },
        )
        space = table.priced(supernet)
        drawn = Feasible(space).sample(256, stream(0, "latency"))
        ranks = np.linspace(0, len(drawn) - 1, _REFERENCES).astype(int)
        paths = as_paths(drawn[np.argsort(space.columns(drawn)[LATENCY])[ranks]])
        sums = space.columns(paths)[LATENCY]
        times = time_networks(supernet, [supernet.extract(path) for path in paths], settings)
        # Where the sums hardly differ, noise would decide the slope, so it leans towards 1.
        spread, lean = sums - sums.mean(), (0.05 * sums.mean()) ** 2
        slope = max((spread @ times + lean) / (spread @ spread + lean), 0.1)
        table.milliseconds = {name: ms * slope for name, ms in table.milliseconds.items()}
        rest = table.milliseconds[FIXED] + np.median(times - slope * sums)
        table.milliseconds[FIXED] = max(float(rest), 0)
        table.references = list(zip(map(space.architecture, paths), times.tolist(), strict=True))
        return table

    @classmethod
    def _fit(cls, supernet: Supernet, settings: LatencySettings) -> Self:
        """Widths have too many options to time, so whole networks price each kind of work."""
        space, rng = supernet.space, stream(0, "latency")
        feasible = Feasible(space)
        bounds = np.full((_FITTED, len(space.cost_names)), np.inf)
        least, most = feasible.smallest[0], feasible.largest[0]
        bounds[:, 0] = np.geomspace(max(least, most / 32), most, _FITTED)
        rows = space.fitted(feasible.sample(_FITTED, rng), bounds, rng, grow=True)
        paths = as_paths(rows)
        times = np.empty(_FITTED)
        for group in range(_FITTED // _REFERENCES):  # a few networks in memory, of all sizes
            some = slice(group, None, _FITTED // _REFERENCES)
            times[some] = time_networks(
                supernet, list(map(supernet.extract, paths[some])), settings
            )
        amounts = {FIXED: np.ones(_FITTED)} | {
            kind: Space(space.choices, cost_names=(kind,), products=terms).costs(rows)[:, 0]
            for kind, terms in supernet.work.items()
        }
        shares = np.column_stack(list(amounts.values())) / times[:, None]  # errors are relative
        scales = shares.max(0)
        prices = scipy.optimize.nnls(shares / scales, np.ones(_FITTED))[0] / scales
        return cls(
            machine=_machine(settings),
            settings=settings,
            space_fingerprint=supernet.fingerprint(),
            milliseconds=dict(zip(amounts, prices.tolist(), strict=True)),
            references=list(
                zip(map(space.architecture, paths[some]), times[some].tolist(), strict=True)
            ),
        )

    @classmethod
    def read(cls, file: str) -> Self:
        try:
            return cls.model_validate(json.loads(Path(file).expanduser().read_bytes()))
        except ValidationError as error:
            raise RaynasError(f"{file} is not a latency table: {explain(error)}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise RaynasError(f"cannot read the latency table {file}: {error}") from None

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def priced(self, supernet: Supernet) -> Space:
        """Return the supernet's space, with latency among its costs."""
        if self.space_fingerprint != supernet.fingerprint():
            raise RaynasError(
                "the latency table was measured for another space, scale, image shape or number "
                f"of classes; this run has inputs of {supernet.example} and "
                f"{math.prod(supernet.output_shape[:1])} outputs"
            )
        scopes = {FIXED: ALWAYS} if supernet.work else supernet.scopes
        known, prices = {*scopes, *supernet.work}, self.milliseconds
        if odd := sorted(known ^ prices.keys()):
            verb = "lacks" if odd[0] in known else "has the unknown option"
            raise RaynasError(f"the latency table {verb} {odd[0]!r}")
        return supernet.space.with_latency(
            ((when, prices[name]) for name, when in scopes.items()),
            (
                term._replace(amounts=(prices[kind] * term.amounts[0],))
                for kind, terms in supernet.work.items()
                for term in terms
            ),
        )

    def is_local(self) -> bool:
        return bool(self.references) and self.machine == _machine(self.settings)

    def check(self, supernet: Supernet, architectures: Sequence[Architecture]) -> list[float]:
        """Time whole networks. The references run in turn with them, and if the machine is busier
        or quieter than when the table was made, that is divided out.
        """
        references, then = zip(*self.references, strict=True)
        paths = map(supernet.space.path, [*references, *architectures])
        now = time_networks(supernet, list(map(supernet.extract, paths)), self.settings)
        return (now[len(then) :] / np.median(now[: len(then)] / then)).tolist()


def time_networks(
    supernet: Supernet, networks: Sequence[nn.Module], settings: LatencySettings
) -> np.ndarray:
    def once(network: nn.Module) -> int:
        began = _clock(settings.device)
        call(network, inputs)
        return _clock(settings.device) - began

    with _bench(supernet, settings) as inputs, torch.no_grad():
        for network in networks:
            network.eval().to(settings.device)
        rounds = [[once(network) for network in networks] for _ in _rounds()]
    return np.array([_typical(times) for times in zip(*rounds, strict=True)])


@contextmanager
def _bench(supernet: Supernet, settings: LatencySettings) -> Iterator[Any]:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise RaynasError(
            "latency.device=cuda, but this machine has no GPU; run `raynas latency` on one that "
            "has, and give its file as latency.table"
        )
    with torch_threads(settings.threads):
        yield to_device(supernet.example.noise(settings.batch), torch.device(settings.device))


def _rounds() -> Iterator[int]:
    end = time.monotonic() + _SECONDS
    return (i for i in range(_MOST_ROUNDS) if i < _FEWEST_ROUNDS or time.monotonic() < end)


def _clock(device: str) -> int:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter_ns()


def _typical(nanoseconds: Sequence[int]) -> float:
    return float(np.quantile(nanoseconds, _QUANTILE)) / 1e6


def _machine(settings: LatencySettings) -> str:
    if settings.device == "cuda":
        return torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return f"{torch.cpu.get_capabilities().get('cpu_name')} ({platform.machine()})"
