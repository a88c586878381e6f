"""`PDNASSearch`: the guided searcher behind Tune's `Searcher` interface."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from raynas.errors import RaynasError, suggest
from raynas.searchers.guided import GuidedSearch
from raynas.space.space import Space, SpacePath
from raynas.tune.config_space import Config, ConfigSpace
from raynas.tune.goals import Names, objectives_of, parse_goals
from raynas.tune.limits import ConfigLimits
from raynas.tune.placeholders import hidden_objects
from raynas.tune.prior_opinion import PriorOpinion

STATE_FORMAT = 1
_PATIENCE = 3  # trials that end without a metric, before any has had it


class PDNASSearch(Searcher):
    """NSGA-II's offspring, screened by a model of the results so far. It repeats no configuration.

        searcher = PDNASSearch(metric=["acc", "macs"], mode=["max", "min"], seed=0)
        tune.Tuner(train, param_space={...}, tune_config=tune.TuneConfig(search_alg=searcher))

    Args:
        space: A raynas space (`supernet.space`), whose paths reach a trial as
            `config["architecture"]`; or a `param_space`, if the Tuner is not given one.
        metric: One metric or several. One alone may be left to `TuneConfig`.
        mode: "min" or "max" for each metric.
        limits: Upper bounds, such as `{"macs": "50M"}`, that no trial will break.
        cost: From a config to the values that `limits` bound. A raynas space needs none.
        points_to_evaluate: Configs to try first.
        evaluated_rewards: Their results, if they are past trials that need not run again.
        warm_start: A finished raynas run, or its folder. Its discriminator and supernet scores
            guide the first metric for as long as they prove right. It also provides `space`.
        prior: A file from `raynas priors` for the raynas `space`, which guides it likewise.
        seed: Makes a sequential study repeatable.
    """

    def __init__(
        self,
        space: Any = None,
        metric: Names | None = None,
        mode: Names | None = None,
        *,
        limits: Mapping[str, float | str] | None = None,
        cost: Callable[[Config], Mapping[str, float]] | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
        warm_start: Any = None,
        prior: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        # Tune ends a whole experiment if one result lacks `self.metric`, so that stays None.
        super().__init__()
        self._given = metric, mode
        self.goals = parse_goals(metric, mode) if metric and mode else {}
        self._seed = secrets.randbits(32) if seed is None else seed
        self._hint = None if warm_start is None else _hint_of(warm_start)
        self._own_space = dict(space) if isinstance(space, Mapping) else None
        self._network = self._network_of(None if isinstance(space, Mapping) else space)
        if prior is not None:
            if self._hint or not self._network:
                raise RaynasError("prior= needs a raynas space as space=, and no warm_start")
            self._hint = PriorOpinion(self._network, prior)
        tabled = self._network.cost_names if self._network else ()
        self._limits = ConfigLimits(limits or {}, cost, tabled)
        self._points = list(points_to_evaluate or ())
        self._past: list[tuple[Config, Any]] = []
        if evaluated_rewards is not None:
            if len(evaluated_rewards) != len(self._points):
                raise RaynasError(
                    "evaluated_rewards needs one entry for each of points_to_evaluate"
                )
            self._past = list(zip(self._points, evaluated_rewards, strict=True))
            self._points = []
        self._configs: ConfigSpace | None = None
        self._search: GuidedSearch | None = None
        self._saved: dict[str, Any] | None = None  # from `restore`, until the space is known
        self._running: dict[str, SpacePath] = {}
        self._points_used = 0
        self._latest: dict[str, dict[str, Any]] = {}  # the metrics of running trials
        self._reported: set[str] = set()
        self._without_metric: list[
            list[str]
        ] = []  # what trials without a metric reported in its place
        self._patience = _PATIENCE

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        own_metric, own_mode = self._given
        if not self.goals and (own_mode or mode):
            self.goals = parse_goals(own_metric or metric or DEFAULT_METRIC, own_mode or mode or "")
        named = metric or next(iter(self.goals), None)
        if self.goals and (named not in self.goals or mode not in (None, self.goals[named])):
            raise RaynasError(
                f"TuneConfig has metric={metric!r} and mode={mode!r}, but the searcher has "
                f"{self.goals}; make them agree, or leave them out of TuneConfig"
            )
        if 0 < spec.get("num_samples", 0) < _PATIENCE:
            self._patience = spec["num_samples"]
        if self._own_space is not None:
            return False  # Tune then refuses any domain in `config`, and keeps its constants
        if self._search:  # a searcher that goes on into another experiment
            self._saved = self.get_state()
            self._search = None
        self._configs = ConfigSpace(config, self._network, hidden_objects())
        self._prepared()
        return True

    def suggest(self, trial_id: str) -> Any:
        configs, search = self._prepared()
        self._check_metrics()
        while self._points_used < len(self._points):
            path, config = configs.locate(self._points[self._points_used])
            earlier = (configs.locate(point)[1] for point in self._points[: self._points_used])
            self._points_used += 1
            # Points that are close in a range share a path, so that alone is not a repeat.
            known = chain([configs.config(path)], earlier) if path in search.asked else ()
            if not any(configs.equal(config, other) for other in known):
                search.asked[path] = None
                self._running[trial_id] = path
                return config
        if paths := search.ask(1):
            self._running[trial_id] = paths[0]
            return configs.config(paths[0])
        if not search.asked:
            raise RaynasError(f"none of {len(search.refused):,} configs meets {self._limits}")
        return Searcher.FINISHED

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        flat = flatten_dict(result)
        metrics = {metric: flat[metric] for metric in self.goals if metric in flat}
        self._reported.update(metrics)
        self._latest.setdefault(trial_id, {}).update(metrics)
        self._check_metrics()

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Record a trial's result: its last values if stopped early, the worst if it failed."""
        _, search = self._prepared()
        if not error:
            self.on_trial_result(trial_id, result or {})
        metrics = self._latest.pop(trial_id, {})
        path = self._running.pop(trial_id, None)
        if path is None:
            return
        search.tell([path], np.array([objectives_of({} if error else metrics, self.goals)]))
        if result and not error and self._reported < self.goals.keys():
            self._without_metric.append(list(flatten_dict(result)))
            self._check_metrics()

    def add_evaluated_point(
        self,
        parameters: Config,
        value: Any,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """Add a past result: a number, a number for each metric, or a dict of metrics."""
        if pruned and value is None and intermediate_values:
            value = intermediate_values[-1]
        self._past.append((parameters, {} if error or value is None else value))
        if self._search:
            self._prepared()

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: str | None = None) -> None:
        """Add past results, with all metrics: a `ResultGrid`, `ExperimentAnalysis` or trials."""
        trials = getattr(trials_or_analysis, "trials", trials_or_analysis)
        if hasattr(trials, "config"):  # a single trial
            trials = [trials]
        for trial in trials:
            failed = getattr(trial, "error", None) or getattr(trial, "status", "") == "ERROR"
            metrics = trial.last_result if hasattr(trial, "last_result") else trial.metrics
            if trial.config and (failed or metrics):
                self.add_evaluated_point(trial.config, metrics, error=bool(failed))

    def get_state(self) -> dict[str, Any]:
        """Return the state to save. The model is left out: it follows from seed and results."""
        if self._search is None and self._saved:
            return self._saved
        configs, search = self._prepared()
        return {
            "format": STATE_FORMAT,
            "study": self._fingerprint(configs),
            # Tuner.restore calls set_search_properties only if it is given the param_space again.
            "configs": configs.without_objects() if self._own_space is None else None,
            "seed": self._seed,
            "asked": list(search.asked),
            "refused": list(search.refused),
            "told": list(search.told),
            "objectives": search.objectives.tolist(),
            "running": dict(self._running),
            "points_used": self._points_used,
            "reported": sorted(self._reported),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT:
            raise RaynasError(
                f"this raynas reads searcher states of format {STATE_FORMAT}; upgrade it"
            )
        self._saved = state
        self._search = None
        self._configs = self._configs or state["configs"]
        self._past.clear()  # they are in the state

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(cloudpickle.loads(Path(checkpoint_path).read_bytes()))

    def _check_metrics(self) -> None:
        """Raise if several trials have ended and none has reported one of the metrics.

        Raised at a trial's end, this only fails the trial. At Tune's next call, it ends the study.
        """
        missing = [metric for metric in self.goals if metric not in self._reported]
        if missing and len(self._without_metric) >= self._patience:
            raise RaynasError(
                f"no trial has reported the metric {missing[0]!r}; add it to tune.report(), or "
                f"change the searcher's metric: {suggest(missing[0], self._without_metric[-1])}"
            )

    def _prepared(self) -> tuple[ConfigSpace, GuidedSearch]:
        """Return the space and the search, up to date with any restored state and past results."""
        if not self.goals:
            raise RaynasError(
                "PDNASSearch needs metric= and mode=, as in PDNASSearch(metric='acc', mode='max')"
            )
        if self._configs is None:
            self._configs = ConfigSpace(self._own_space or {}, self._network, {})
        if self._search is None:
            self._search = self._start(self._configs)
        if self._past:
            past, self._past = self._past, []
            paths = [self._configs.locate(config, strict=False)[0] for config, _ in past]
            self._search.tell(paths, np.array([self._objectives(value) for _, value in past]))
        return self._configs, self._search

    def _start(self, configs: ConfigSpace) -> GuidedSearch:
        saved, self._saved = self._saved, None
        if saved and saved["study"] != self._fingerprint(configs):
            raise RaynasError(
                "the searcher's state is from another space or other metrics; use a new searcher"
            )
        if saved:
            self._seed = saved["seed"]
        feasible, excess = self._limits.on(configs)
        for point in self._points:
            path = configs.locate(point)[0]
            if excess(path) > 0 or not feasible.new_among(configs.space.rows(path), ()):
                raise RaynasError(f"the point {point} breaks {self._limits}")
        favourites = self._hint.favourites if self._hint else []
        search = GuidedSearch(feasible, len(self.goals), self._seed, excess, self._hint, favourites)
        if saved:
            search.tell(
                list(map(tuple, saved["told"])),
                np.reshape(saved["objectives"], (-1, len(self.goals))),
            )
            search.asked = dict.fromkeys(map(tuple, saved["asked"]))
            search.refused = dict.fromkeys(map(tuple, saved["refused"]))
            self._running = {trial: tuple(path) for trial, path in saved["running"].items()}
            self._points_used = saved["points_used"]
            self._reported = set(saved["reported"])
        return search

    def _objectives(self, value: Any) -> list[float]:
        if not isinstance(value, Mapping):
            numbers = np.ravel(value).tolist()
            if len(numbers) != len(self.goals):
                raise RaynasError(
                    f"the past result {value!r} needs a value for each of {list(self.goals)}"
                )
            value = dict(zip(self.goals, numbers, strict=True))
        return objectives_of(value, self.goals)

    def _fingerprint(self, configs: ConfigSpace) -> str:
        study = [self.goals, [(choice.name, choice.options) for choice in configs.space.choices]]
        return hashlib.sha256(json.dumps(study).encode()).hexdigest()

    def _network_of(self, space: Any) -> Space | None:
        space = getattr(space, "space", space)
        if space is not None and not isinstance(space, Space):
            raise RaynasError(
                "space must be a param_space dict or a raynas space: for a network, pass "
                "raynas.Supernet(network, (channels, height, width)).space"
            )
        if space and self._hint and space.choices != self._hint.space.choices:
            raise RaynasError("the warm_start run searched another space")
        return space or (self._hint.space if self._hint else None)


def _hint_of(run: Any) -> Any:
    from raynas.api import load  # these import torch, which a plain study does not need
    from raynas.tune.warm_start import RunOpinion

    return RunOpinion(load(run) if isinstance(run, str | os.PathLike) else run)
