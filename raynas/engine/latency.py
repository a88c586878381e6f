"""Timing each option of a space on a device, so that a path's latency is a sum."""

import json
import math
import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
import scipy
import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, ValidationError

from raynas.engine.runtimes import (
    LatencySettings,
    Pass,
    clock,
    one_pass,
    rounds,
    time_passes,
    typical,
)
from raynas.errors import RaynasError
from raynas.schema import explain
from raynas.seeds import stream
from raynas.space.diagram import ALWAYS
from raynas.space.limits import Feasible
from raynas.space.space import LATENCY, Architecture, Space, SpacePath, as_paths
from raynas.supernet.probe import FIXED, meter, scope_names, torch_threads
from raynas.supernet.supernet import Supernet

_REFERENCES, _FITTED = 8, {"torch": 32, "onnxruntime": 16}  # whole networks
# A network is dear to prepare for onnxruntime, so those that are timed again and again are kept.
_PASSES: WeakKeyDictionary[Supernet, dict[tuple[SpacePath, LatencySettings], Pass]]
_PASSES = WeakKeyDictionary()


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
        inputs = settings.inputs(supernet.example)
        with torch_threads(settings.threads):
            network = supernet.network.to(settings.device)
            try:
                timed = [
                    meter(network, inputs, partial(clock, settings.device))[0] for _ in rounds()
                ]
            finally:
                supernet.cpu()
        table = cls(
            machine=_machine(settings),
            settings=settings,
            space_fingerprint=supernet.fingerprint(),
            milliseconds={
                name: typical([spent[scope] for spent in timed])
                for scope, name in scope_names(network, timed[0]).items()
            },
        )
        space = table.priced(supernet)
        drawn = Feasible(space).sample(256, stream(0, "latency"))
        ranks = np.linspace(0, len(drawn) - 1, _REFERENCES).astype(int)
        paths = as_paths(drawn[np.argsort(space.columns(drawn)[LATENCY])[ranks]])
        sums = space.columns(paths)[LATENCY]
        times = _time_paths(supernet, paths, settings, _REFERENCES)
        # Where the sums hardly differ, noise would decide the slope, so it leans towards 1, or in
        # another runtime towards the ratio of the two.
        usual = 1 if settings.runtime == "torch" else times.mean() / sums.mean()
        spread, lean = sums - sums.mean(), (0.05 * sums.mean()) ** 2
        slope = max((spread @ times + usual * lean) / (spread @ spread + lean), 0.1 * usual)
        table.milliseconds = {name: ms * slope for name, ms in table.milliseconds.items()}
        rest = table.milliseconds[FIXED] + np.median(times - slope * sums)
        table.milliseconds[FIXED] = max(float(rest), 0)
        table.references = list(zip(map(space.architecture, paths), times.tolist(), strict=True))
        return table

    @classmethod
    def _fit(cls, supernet: Supernet, settings: LatencySettings) -> Self:
        """Widths have too many options to time, so whole networks price each kind of work."""
        space, rng = supernet.space, stream(0, "latency")
        feasible, count = Feasible(space), _FITTED[settings.runtime]
        bounds = np.full((count, len(space.cost_names)), np.inf)
        least, most = feasible.smallest[0], feasible.largest[0]
        bounds[:, 0] = np.geomspace(max(least, most / 32), most, count)
        rows = space.fitted(feasible.sample(count, rng), bounds, rng, grow=True)
        paths = as_paths(rows)
        times = np.empty(count)
        for group in range(count // _REFERENCES):  # a few networks in memory, of all sizes
            some = slice(group, None, count // _REFERENCES)
            is_last = group == count // _REFERENCES - 1
            times[some] = _time_paths(supernet, paths[some], settings, _REFERENCES * is_last)
        amounts = {FIXED: np.ones(count)} | {
            kind: Space(space.choices, cost_names=(kind,), products=terms).costs(rows)[:, 0]
            for kind, terms in supernet.work.items()
        }
        shares = np.column_stack(list(amounts.values())) / times[:, None]  # errors are relative
        scales = shares.max(0)
        prices = scipy.optimize.nnls(shares / scales, np.ones(count))[0] / scales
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
        paths = list(map(supernet.space.path, [*references, *architectures]))
        now = _time_paths(supernet, paths, self.settings, len(references))
        return (now[len(then) :] / np.median(now[: len(then)] / then)).tolist()


def _time_paths(
    supernet: Supernet, paths: Sequence[SpacePath], settings: LatencySettings, keep: int = 0
) -> np.ndarray:
    """Return the milliseconds of whole networks. The first few are kept for later timings."""
    kept = _PASSES.setdefault(supernet, {})
    passes = [
        kept.get((path, settings)) or one_pass(supernet.extract(path), supernet.example, settings)
        for path in paths
    ]
    kept |= {(path, settings): run for path, run in zip(paths[:keep], passes, strict=False)}
    return time_passes(passes, settings)


def _machine(settings: LatencySettings) -> str:
    if settings.device == "cuda":
        return torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return f"{torch.cpu.get_capabilities().get('cpu_name')} ({platform.machine()})"
