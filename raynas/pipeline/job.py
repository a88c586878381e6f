"""One driver's part of a run: it plans, runs the stages, and replaces lost actors."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from raynas.cluster import layout
from raynas.cluster.actors import Cargo
from raynas.cluster.failures import Lost, Regroup
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.shipping import ship
from raynas.cluster.start import Connection
from raynas.cluster.workers import Workers
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.checks import space_outputs
from raynas.engine.device import Arrays, to_arrays
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.inputs.loading import Inputs
from raynas.inputs.pretrained import licence_of
from raynas.pipeline.derived import inheritance
from raynas.pipeline.display import Display
from raynas.pipeline.methods import method_of
from raynas.pipeline.plan import Plan, fit_to_time, make_plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.stage import Search
from raynas.results.record import Record
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import Manifest, Run, put, put_arrays, put_table
from raynas.supernet.inputs import Example

_MOST_LOSSES = 8  # in a row, with nothing saved between them


class Job:
    """`trained` is the run whose supernet a search for a new budget starts from."""

    def __init__(self, inputs: Inputs, display: Display, trained: Run | None = None) -> None:
        self._inputs, self._display, self._trained = inputs, display, trained
        self._settings, method = inputs.settings, method_of(inputs.settings)
        self._stages, self._trainee = method.stages, method.trainee(inputs)
        for stage in self._stages:
            stage.check(Plan(self._settings, self._stages, inputs))
        display.introduce(inputs)
        self._record: Record | None = None
        self._held = ExitStack()  # what lasts from the run's opening to its end

    def dry_run(self, connection: Connection) -> dict[str, float]:
        """Return the seconds that each kind of work would take."""
        self._connect(connection)
        with self._workers() as workers:
            try:
                return self._plan(workers, rehearse=True)[1]
            except Regroup as cause:
                raise RaynasError(f"the rehearsal lost its workers: {cause}; try again") from cause

    def start(self, folder: Folder, request: dict[str, Any], connection: Connection) -> Run:
        """Return a new run, finished. Nothing is written until its plan is known to fit."""
        lease = Lease(folder, self._display.status)
        # A run that may yet prove too long for its time leaves nothing behind. Any other takes
        # its lease at once, so that `raynas status` shows what it waits for.
        is_timed = bool(self._settings.time)

        def create(plan: Plan) -> Run:
            if is_timed:
                self._held.enter_context(lease)
            return self._create_run(folder, plan, request)

        self._connect(connection)
        with nullcontext() if is_timed else lease:
            return self._complete(create, rehearse=is_timed)

    def resume(self, folder: Folder, connection: Connection) -> Run:
        with Lease(folder, self._display.status):
            run = Run.open(folder)  # its last owner may have committed since it was first opened
            run.commit()  # Taking the next manifest number stops that owner from committing.
            if damage := run.damage():
                if not run.roll_back():
                    run.commit(checkpoint=put_arrays(folder, "checkpoints", self._initial_state()))
                self._display.say(f"{damage.reason}. Going back to step {run.manifest.step}.")
            self._connect(connection)
            return self._complete(lambda plan: run, rehearse=False)

    def _connect(self, connection: Connection) -> None:
        inputs, training, can_grow = self._inputs, self._settings.training, not connection.open()
        batch = min(training.batch, max(inputs.examples // 2, 2))  # DARTS trains on half
        has_workers = getattr(inputs.data.split(TRAIN), "workers", 0)
        streamed = bool(self._settings.data.stream or has_workers)
        cluster = layout.resolve(
            self._settings.cluster, batch, can_grow=can_grow, streamed=streamed
        )
        self._settings = self._settings.changed({"cluster": cluster.model_dump()})
        splits = {kind: ship(inputs.data.split(kind)) for kind in (TRAIN, VALIDATION)}
        self._cargo = Cargo(ship(inputs.problem), ship(self._trainee), splits)

    @contextmanager
    def _workers(self) -> Iterator[Workers]:
        workers = Workers(self._cargo, self._settings.cluster)
        try:
            yield workers
        finally:
            workers.stop()

    def _plan(self, workers: Workers, rehearse: bool) -> tuple[Plan, dict[str, float]]:
        """Return the plan for these workers, and after a rehearsal its seconds."""
        abilities, began = workers.start(self._display.waiting), self._display.began
        planned = partial(make_plan, stages=self._stages, inputs=self._inputs, abilities=abilities)
        plan = planned(self._settings)
        if not rehearse:
            return plan, {}
        settings, state = plan.settings, self._initial_state()
        original = state if settings.is_elastic else None
        workers.configure(settings.training, settings.scoring, settings.seed, 0, state, 0, original)
        pace = Pace(workers, plan, time.monotonic() - began)
        if settings.time:
            plan.seconds(pace)  # The rehearsal's own time comes out of the budget.
            pace.start = time.monotonic() - began
            plan = fit_to_time(self._settings, planned, pace)
        seconds = plan.seconds(pace)
        self._display.schedule(plan.describe(), seconds)
        return plan, seconds

    def _complete(self, open_run: Callable[[Plan], Run], rehearse: bool) -> Run:
        """Run the stages until they are done, with new workers whenever the old ones are lost."""
        losses = 0
        with self._held:
            while True:
                before = self._progress()
                try:
                    with self._workers() as workers:
                        plan, _ = self._plan(workers, rehearse and not self._record)
                        self._settings = plan.settings  # later workers keep to what was decided
                        record = self._record or self._open(open_run(plan))
                        search = Search(plan, record, workers, self._discriminator, self._display)
                        self._attempt(search)
                        return record.run
                except Regroup as cause:
                    self._note_restart(cause)
                    is_stuck = self._progress() == before
                    losses = losses + isinstance(cause, Lost) if is_stuck else 0
                    if losses == _MOST_LOSSES:
                        message = f"the workers were lost {losses} times in a row: {cause}"
                        raise RaynasError(message) from cause

    def _open(self, run: Run) -> Record:
        space = self._inputs.feasible.space
        self._record = Record(run, self._settings, space, self._display.began)
        self._discriminator = RemoteDiscriminator(space, self._settings.rule, self._record.scores)
        self._held.enter_context(closing(self._discriminator))
        self._held.enter_context(self._display)
        return self._record

    def _progress(self) -> object:
        """Return something that changes whenever more work has been stored."""
        if not self._record:
            return None
        manifest = self._record.run.manifest
        return manifest.step, manifest.evaluations, manifest.confirmations

    def _note_restart(self, cause: Regroup) -> None:
        if self._record:
            self._record.commit()
            self._record.spend_on("restarting")
        step = self._record.run.manifest.step if self._record else 0
        self._display.regrouping(step, str(cause))

    def _attempt(self, search: Search) -> None:
        run, settings, workers = search.run, search.settings, search.workers
        if run.manifest.settings != (decided := settings.model_dump(mode="json")):
            run.commit(settings=decided)
        search.configure()
        self._display.trainers(len(workers.trainers), settings)
        try:
            for stage in self._stages:
                stage.run(search)
        except KeyboardInterrupt:
            with suppress(Lost):
                search.save()
            raise
        except RaynasError:  # the weights may be spoilt, but the scores stand
            with suppress(RaynasError):
                search.record.commit()
            raise
        finally:
            self._settings = search.settings  # a trial may have settled the recipe

    def _source(self) -> Run | None:
        """Return the run whose trained supernet this one starts from, if there is one."""
        settings = self._settings
        if settings.origin and (settings.is_elastic or not settings.architecture):
            return self._trained or Run.open(settings.origin)
        return None

    def _initial_state(self) -> Arrays:
        if source := self._source():
            return weights_of(source.arrays(source.manifest.checkpoint))
        return to_arrays(self._trainee.network.state_dict())

    def _create_run(self, folder: Folder, plan: Plan, request: dict[str, Any]) -> Run:
        inputs, table, prior = self._inputs, self._inputs.latency, self._inputs.prior
        supernet, task, shape = inputs.problem.supernet, inputs.problem.task, inputs.shape
        manifest = Manifest(
            settings=plan.settings.model_dump(mode="json"),
            request=request,
            metric=task.metric,
            outputs=task.outputs,
            shape=None if isinstance(shape, Example) else shape,
            example=shape.form if isinstance(shape, Example) else None,
            classes=inputs.classes,
            data_fingerprint=inputs.data.fingerprint(),
            space_fingerprint=supernet.fingerprint(),
            space_outputs=put_arrays(folder, "outputs", space_outputs(supernet)),
            shortlist=inputs.shortlist,
            licence=licence_of(plan.settings),
            space_size=inputs.feasible.count,
            splits=put_table(folder, "splits", inputs.data.split_table()),
            checkpoint=put_arrays(folder, "checkpoints", self._initial_state()),
            step=self._trained.manifest.step if self._trained else 0,
            latency=put(folder, "latency", "json", table.as_bytes()) if table else None,
            prior=put(folder, "priors", "json", prior.as_bytes()) if prior else None,
        )
        if source := self._source():
            manifest = manifest.model_copy(update=inheritance(source, folder, plan.settings))
        return Run.create(folder, manifest)
