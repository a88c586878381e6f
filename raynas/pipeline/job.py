"""One driver's part of a run: its checked inputs, and its actors, started anew when one is lost."""

import copy
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
import torch

from raynas.cluster.actors import ScoringJob
from raynas.cluster.failures import Lost, Regroup
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.shipping import serialise
from raynas.cluster.start import connect
from raynas.cluster.workers import Blueprint, Workers
from raynas.data.splits import SPLIT_NAMES, TRAIN, VALIDATION
from raynas.engine.checks import space_outputs
from raynas.engine.device import Arrays, to_arrays
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.networks.blocks import without_classifier
from raynas.pipeline.display import Display
from raynas.pipeline.duration import format_duration
from raynas.pipeline.estimate import fitted, rehearse
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.record import Record
from raynas.pipeline.settings import Settings
from raynas.pipeline.stages import Pipeline, paths_to_score, stage_bounds
from raynas.pipeline.tuning import for_the_cluster, is_short_of_memory
from raynas.seeds import stream
from raynas.space.limits import Feasible, format_quantity
from raynas.space.probable import PRIOR_SMOOTHING, Probable
from raynas.space.space import LATENCY, UNITS, as_paths
from raynas.store.folder import Folder
from raynas.store.run import Manifest, Run, put, put_arrays, put_table

_MOST_LOSSES = 8  # in a row, with nothing saved between them
_WORKERS_START_SECONDS = 4


def _progress(run: Run) -> object:
    return run.manifest.step, run.manifest.evaluations, run.manifest.confirmations


class Job:
    def __init__(self, settings: Settings, inputs: Inputs, display: Display) -> None:
        self._request = settings.model_dump(mode="json", exclude_unset=True)
        chose_metric, settings = (
            settings.scoring.metric == "auto",
            settings.for_data(inputs.dataset),
        )
        self._settings, self._inputs, self._display = settings, inputs, display
        self._dataset, self._supernet = dataset, supernet = inputs.dataset, inputs.supernet
        self._began = display.began
        self._train = dataset.split(TRAIN)
        self._bounds = stage_bounds(settings, len(self._train))
        self._feasible = feasible = Feasible(supernet.space, settings.limits)
        self._scoring_images = settings.scoring.images(dataset, settings.seed)
        self._drawing = feasible
        if inputs.prior:
            self._drawing = Probable(supernet.space, inputs.prior, settings.limits, PRIOR_SMOOTHING)
        supernet.normalize.fit(self._scoring_images[0].pixels)
        self._try_objectives()
        display.say(f"Data: {dataset.describe()}")
        if chose_metric and settings.training.balance:
            display.say(
                "The classes are skewed, so networks are trained and judged for balanced accuracy, "
                "in which every class counts equally. --set scoring.metric=accuracy changes that."
            )
        if settings.scoring.matches:  # a head that has no one embedding is refused here
            without_classifier(copy.deepcopy(supernet), len(dataset.classes))
        ends = zip(supernet.space.cost_names, feasible.smallest, feasible.largest, strict=True)
        ranges = {name: pair for name, *pair in ends}
        text = " to ".join(map(format_quantity, ranges["macs"])) + " MACs"
        if inputs.latency:
            times = " to ".join(f"{end / UNITS[LATENCY]:.3g}" for end in ranges[LATENCY])
            text += f" and {times} ms on {inputs.latency.machine}"
        if not settings.architecture:
            if feasible.count < supernet.space.size:
                about = "" if feasible.count_is_exact else "about "
                text += f"; {about}{feasible.count:,} of them meet the limits"
            display.say(f"Space: {supernet.space.size:,} paths of {text}")

    def _try_objectives(self) -> None:
        """On the untrained supernet, so that a mistake in one does not wait for the search."""
        if objectives := self._inputs.objectives:
            calibration, validation = self._scoring_images
            images = calibration[:8], validation
            plain = ScoringSettings(metric=self._settings.scoring.metric)
            scorer = Scorer(self._supernet, *images, plain, torch.device("cpu"))
            scorer.score(as_paths(self._feasible.sample(1, stream(0, "trial"))), None, objectives)

    @contextmanager
    def connected(self, address: str | None) -> Iterator[None]:
        """Join or start Ray, and settle the settings that depend on the cluster."""
        with connect(address) as private:
            self._given, self._private = self._settings, private
            self._settle(self._given)
            self._images = ray.put(self._train), ray.put(self._dataset.split(VALIDATION))
            self._code = serialise(self._supernet), serialise(self._inputs.objectives)
            yield

    def estimate(self) -> dict[str, float]:
        """The seconds of each kind of work, by a rehearsal. With `time`, the schedule is fitted."""
        try:
            with self._workers(0, self._initial_state()) as workers:
                started = time.monotonic() - self._began
                pace = rehearse(workers, self._settings, self._drawing, len(self._train), started)
        except Regroup as cause:
            raise RaynasError(f"the rehearsal lost its workers: {cause}; try again") from cause
        if self._given.time:  # the rehearsal is spent, and the workers start once more
            pace = replace(pace, start=time.monotonic() - self._began + _WORKERS_START_SECONDS)
            self._settle(fitted(self._given, pace))
        settings, seconds = self._settings, pace.seconds(self._settings)
        confirm, scored = settings.confirm, paths_to_score(settings, self._bounds, pace.space_size)
        plan = [
            f"{settings.training.epochs} epochs" * bool(seconds["training"]),
            f"{scored:,} paths to score" * bool(scored),
            f"up to {confirm.trainings + confirm.random} finalists of {confirm.epochs} epochs"
            * bool(confirm.trainings),
        ]
        parts = ", ".join(f"{name} {format_duration(x)}" for name, x in seconds.items() if x)
        self._display.say(f"Schedule: {', '.join(filter(None, plan))}")
        self._display.say(f"Time: about {format_duration(sum(seconds.values()))} ({parts})")
        return seconds

    def _settle(self, settings: Settings) -> None:
        self._bounds = stage_bounds(settings, len(self._train))
        self._settings = for_the_cluster(
            settings, self._inputs, self._feasible, self._bounds, can_grow=not self._private
        )

    def _initial_state(self) -> Arrays:
        if origin := self._inputs.trained:
            return weights_of(origin.arrays(origin.manifest.checkpoint))
        return to_arrays((self._inputs.relaxation or self._supernet).state_dict())

    def create_run(self, folder: Folder) -> Run:
        dataset, table = self._dataset, self._inputs.latency
        names = pa.array(dataset.names(), pa.string())
        splits = pa.table({"name": names, "split": pa.array(SPLIT_NAMES).take(dataset.splits)})
        origin, prior = self._inputs.trained, self._inputs.prior
        manifest = Manifest(
            settings=self._settings.model_dump(mode="json"),
            request=self._inputs.request or self._request,
            shape=dataset.shape,
            classes=dataset.classes,
            data_fingerprint=dataset.fingerprint(),
            space_fingerprint=self._supernet.fingerprint(),
            splits=put_table(folder, "splits", splits),
            checkpoint=put_arrays(folder, "checkpoints", self._initial_state()),
            space_outputs=put_arrays(folder, "outputs", space_outputs(self._supernet)),
            step=origin.manifest.step if origin else 0,
            space_size=self._feasible.count,
            latency=put(folder, "latency", "json", table.as_bytes()) if table else None,
            prior=put(folder, "priors", "json", prior.as_bytes()) if prior else None,
        )
        return Run.create(folder, manifest)

    def repair(self, run: Run) -> None:
        """If a file of the run is damaged, go back to before it was written."""
        if not (damage := run.damage()):
            return
        if not run.roll_back():
            if self._settings.origin and not self._settings.architecture:
                self._inputs = replace(self._inputs, trained=Run.open(self._settings.origin))
            run.commit(checkpoint=put_arrays(run.folder, "checkpoints", self._initial_state()))
        reason = str(damage).partition("; `raynas")[0]
        self._display.say(f"{reason}. Going back to step {run.manifest.step}.")

    def complete(self, run: Run) -> None:
        settings, losses = self._settings, 0
        record = Record(run, self._supernet.space, list(settings.own_objectives), self._began)
        discriminator = RemoteDiscriminator(record.space, settings.rule, record.scores)
        if len(self._bounds) > 2:
            discriminator.start()  # while the supernet warms up
        with self._display, closing(discriminator):
            while run.manifest.statistics is None:
                before = _progress(run)
                try:
                    self._attempt(record, discriminator)
                except Regroup as cause:
                    record.commit()
                    record.spend_on("restarting")
                    stuck = before == _progress(run)
                    losses = losses + isinstance(cause, Lost) if stuck else 0
                    if losses == _MOST_LOSSES:
                        raise RaynasError(
                            f"the workers were lost {losses} times in a row: {cause}"
                        ) from cause
                    self._display.regrouping(run.manifest.step, str(cause))
                except RaynasError:  # the weights may be spoilt, but the scores stand
                    with suppress(RaynasError):
                        record.commit()
                    raise

    @contextmanager
    def _workers(self, step: int, state: Arrays) -> Iterator[Workers]:
        settings, cluster, relaxation = (
            self._settings,
            self._settings.cluster,
            self._inputs.relaxation,
        )
        assert cluster.threads
        job = ScoringJob(
            *self._code,
            *self._scoring_images,
            settings.scoring,
            cluster.device,
            cluster.threads,
            cluster.hang_seconds,
        )
        relaxed = ray.put((serialise(relaxation), settings.darts)) if relaxation else None
        workers = Workers(
            Blueprint(
                cluster, ray.put(job), *self._images, settings.training, settings.seed, relaxed
            )
        )
        try:
            workers.start(step, state, self._display.waiting)
            yield workers
        finally:
            workers.stop()

    def _attempt(self, record: Record, discriminator: RemoteDiscriminator) -> None:
        run, cluster = record.run, self._settings.cluster
        with self._workers(run.manifest.step, run.arrays(run.manifest.checkpoint)) as workers:
            self._adopt(workers.tuned(), run)
            training, scoring = self._settings.training, self._settings.scoring
            self._display.say(
                f"Trainers: {len(workers.trainers)}, each with {cluster.slot()}, training in "
                f"{training.precision} and scoring in {scoring.precision}"
            )
            pipeline = Pipeline(
                record,
                self._settings,
                self._bounds,
                self._drawing,
                workers,
                discriminator,
                self._display,
            )
            try:
                pipeline.complete(self._inputs)
            except KeyboardInterrupt:
                with suppress(Lost):
                    pipeline.save()
                raise

    def _adopt(self, tuned: dict[str, Any], run: Run) -> None:
        """Store what the trainers chose. If memory is short, all actors must start with it."""
        before, self._settings = self._settings, self._settings.changed(tuned)
        if run.manifest.settings != (resolved := self._settings.model_dump(mode="json")):
            run.commit(settings=resolved)
        if is_short_of_memory(before, self._settings):
            micro_batch, block = tuned["training.micro_batch"], tuned["scoring.block"]
            raise Regroup(f"memory holds {micro_batch} images in training and {block} in scoring")
