"""The confirm stage: stand-alone trainings of finalists, side by side in rounds."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raynas.cluster.workers import Workers
from raynas.pipeline.display import CONFIRMING, Display
from raynas.pipeline.duration import AIM
from raynas.pipeline.record import Record, read_confirmations, score_columns
from raynas.pipeline.settings import Settings
from raynas.searchers.finals import Role, Shortlist
from raynas.searchers.judging import is_unbeatable, winner_of
from raynas.space.space import SpacePath
from raynas.store.run import put_arrays, put_table


class Confirmation:
    """A round depends only on the rounds before it, so a resumed run asks for the same paths."""

    def __init__(
        self,
        record: Record,
        settings: Settings,
        finals: Shortlist,
        workers: Workers,
        display: Display,
    ) -> None:
        self._record, self._space, self._settings = record, record.space, settings
        self._finals, self._workers, self._display = finals, workers, display
        self._recorded = {
            self._space.path(json.loads(row["architecture"])): row
            for row in read_confirmations(record.run).to_pylist()
        }
        self._results: dict[SpacePath, dict[str, Any]] = {}

    def complete(self) -> None:
        confirm, finals = self._settings.confirm, self._finals
        assert confirm.parallel
        self._display.reach(CONFIRMING, 0, confirm.trainings + confirm.random)
        self._record.commit(largest=json.dumps(self._space.architecture(finals.largest)))
        while paths := finals.ask(min(confirm.parallel, confirm.trainings - len(self._results))):
            # The first two are the baselines. Later ones leave time for the random paths.
            if self._is_too_late(paths, confirm.random * (len(self._results) > 1)):
                break
            self._round(paths, list(map(finals.role, paths)))
            finals.tell(paths, [self._expected(self._results[path]) for path in paths])
            winner = winner_of(list(self._results.values()))
            if confirm.stop_early and is_unbeatable(winner) and len(self._results) > 1:
                break
        peers = finals.peers(self._space.path(json.loads(winner["architecture"])), confirm.random)
        if not self._is_too_late(peers):
            self._round(peers, ["random"] * len(peers))
        self._display.reach(CONFIRMING, len(self._results), len(self._results))

    def _is_too_late(self, paths: Sequence[SpacePath], others: int = 0) -> bool:
        """Whether these and some more would overrun the budget, at the finalists' pace so far."""
        new = sum(path not in self._recorded for path in paths)
        if not (self._settings.time and self._results and new):
            return False
        self._record.spend_on("confirming")
        each = self._record.seconds["confirming"] / len(self._results)
        return (
            sum(self._record.seconds.values()) + (new + others) * each > AIM * self._settings.time
        )

    def _round(self, paths: Sequence[SpacePath], roles: Sequence[Role]) -> None:
        confirm, pool = self._settings.confirm, self._workers.pool
        # The median rule. The first two are the baselines, and always run to the end.
        earlier = [row["early_accuracy"] for row in self._results.values()]
        bar = float(np.median(earlier)) if confirm.stop_early and len(earlier) > 1 else -math.inf
        self._workers.confirm_with(
            self._settings.training.model_copy(update={"epochs": confirm.epochs}),
            bar,
            self._settings.is_one_shot,
        )
        pool.submit(path for path in paths if path not in self._recorded)
        while any(path not in self._recorded for path in paths):
            for path, (trial, inherited) in pool.collect().items():
                self._store(path, roles[paths.index(path)], trial, inherited)
            self._display.worked(CONFIRMING, 0, len(self._workers.trainers), pool)
        self._results |= {path: self._recorded[path] for path in paths}
        self._display.worked(CONFIRMING, len(paths), len(self._workers.trainers), pool)

    def _expected(self, row: dict[str, Any]) -> float:
        """A stopped training is taken to gain as much as the finished ones did."""
        finished = [other for other in self._results.values() if not other["stopped"]]
        gains = [other["accuracy"] - other["early_accuracy"] for other in finished] or [0]
        return row["accuracy"] + row["stopped"] * float(np.median(gains))

    def _store(self, path: SpacePath, role: Role, trial: Any, inherited: float | None) -> None:
        run = self._record.run
        weights = None if trial.stopped else put_arrays(run.folder, "networks", trial.weights)
        table = pa.table(
            {
                "architecture": [json.dumps(self._space.architecture(path))],
                **score_columns(self._space, [path], [trial.score], self._record.own),
                "role": [role],
                "supernet_accuracy": pa.array([inherited], pa.float64()),
                "early_accuracy": [trial.early],
                "stopped": [trial.stopped],
                "file": pa.array([weights], pa.string()),
            }
        )
        name = put_table(run.folder, "confirmations", table)
        self._record.plot("confirm/accuracy", len(self._recorded), trial.score.accuracy)
        self._record.commit(confirmations=[*run.manifest.confirmations, name])
        [self._recorded[path]] = table.to_pylist()
