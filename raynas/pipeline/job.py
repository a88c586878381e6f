"""One driver's part of a run: it plans, runs the stages, and replaces lost actors."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from raynas.cluster import layout
from raynas.cluster.actors import Cargo
from raynas.cluster.failures import Lost, Regroup
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.shipping import ship
from raynas.cluster.start import connect
from raynas.cluster.workers import Workers
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.checks import space_outputs
from raynas.engine.device import Arrays, to_arrays
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.inputs.loading import Inputs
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

    def dry_run(self, address: str | None) -> dict[str, float]:
        """Return the seconds that each kind of work would take."""
        with self._connected(address), self._workers() as workers:
            try:
                return self._plan(workers, rehearse=True)[1]
            except Regroup as cause:
                raise RaynasError(f"the rehearsal lost its workers: {cause}; try again") from cause

    def start(self, folder: Folder, request: dict[str, Any], address: str | None) -> Run:
        """Return a new run, finished. Nothing is written until its plan is known to fit."""
        with self._connected(address), ExitStack() as stack:
            lease = partial(stack.enter_context, Lease(folder, self._display.status))
            if not self._settings.time:  # so that `raynas status` shows what the run waits for
                lease()

            def create(plan: Plan) -> Run:
                if self._settings.time:
                    lease()
                return self._create_run(folder, plan, request)

            return self._complete(create)

    def resume(self, folder: Folder, address: str | None) -> Run:
        with Lease(folder, self._display.status):
            run = Run.open(folder)  # its last owner may have committed since it was first opened
            run.commit()  # Taking the next manifest number stops that owner from committing.
            if damage := run.damage():
                if not run.roll_back():
                    run.commit(checkpoint=put_arrays(folder, "checkpoints", self._initial_state()))
                self._display.say(f"{damage.reason}. Going back to step {run.manifest.step}.")
            with self._connected(address):
                return self._complete(run)

    @contextmanager
    def _connected(self, address: str | None) -> Iterator[None]:
        inputs, training = self._inputs, self._settings.training
        with connect(address) as private:
            batch = min(training.batch, max(inputs.examples // 2, 2))  # DARTS trains on half
            streamed = bool(
                self._settings.data.stream or getattr(inputs.data.split(TRAIN), "workers", 0)
            )
            cluster = layout.resolve(
                self._settings.cluster, batch, can_grow=not private, streamed=streamed
            )
            self._settings = self._settings.changed({"cluster": cluster.model_dump()})
            splits = {kind: ship(inputs.data.split(kind)) for kind in (TRAIN, VALIDATION)}
            self._cargo = Cargo(ship(inputs.problem), ship(self._trainee), splits)
            yield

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
        settings = plan.settings
        workers.configure(
            settings.training, settings.scoring, settings.seed, 0, self._initial_state()
        )
        pace = Pace(workers, plan, time.monotonic() - began)
        if settings.time:
            plan.seconds(pace)  # The rehearsal's own time comes out of the budget.
            pace.start = time.monotonic() - began
            plan = fit_to_time(self._settings, planned, pace)
        seconds = plan.seconds(pace)
        self._display.schedule(plan.describe(), seconds)
        return plan, seconds

    def _complete(self, origin: Run | Callable[[Plan], Run]) -> Run:
        """Run the stages until they are done. `origin` is the run, or makes it from the plan."""
        record, losses = None, 0
        with ExitStack() as stack:
            while True:
                before = record and record.progress()
                try:
                    with self._workers() as workers:
                        is_new = not record and not isinstance(origin, Run)
                        plan, _ = self._plan(workers, rehearse=is_new and bool(self._settings.time))
                        if not record:
                            run = origin if isinstance(origin, Run) else origin(plan)
                            record = Record(
                                run, plan.settings, self._inputs.feasible.space, self._display.began
                            )
                            discriminator = RemoteDiscriminator(
                                record.space, plan.settings.rule, record.scores
                            )
                            stack.enter_context(closing(discriminator))
                            stack.enter_context(self._display)
                        self._settings = plan.settings  # later workers keep to what was decided
                        self._attempt(Search(plan, record, workers, discriminator, self._display))
                        return record.run
                except Regroup as cause:
                    if record:
                        record.commit()
                        record.spend_on("restarting")
                    is_stuck = before == (record and record.progress())
                    losses = losses + isinstance(cause, Lost) if is_stuck else 0
                    if losses == _MOST_LOSSES:
                        message = f"the workers were lost {losses} times in a row: {cause}"
                        raise RaynasError(message) from cause
                    self._display.regrouping(record.run.manifest.step if record else 0, str(cause))

    def _attempt(self, search: Search) -> None:
        run, settings, workers = search.run, search.settings, search.workers
        if run.manifest.settings != (decided := settings.model_dump(mode="json")):
            run.commit(settings=decided)
        state = run.arrays(run.manifest.checkpoint)
        workers.configure(settings.training, settings.scoring, settings.seed, search.step, state)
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

    def _initial_state(self) -> Arrays:
        if self._settings.origin and not self._settings.architecture:
            trained = self._trained or Run.open(self._settings.origin)
            return weights_of(trained.arrays(trained.manifest.checkpoint))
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
            space_size=inputs.feasible.count,
            splits=put_table(folder, "splits", inputs.data.split_table()),
            checkpoint=put_arrays(folder, "checkpoints", self._initial_state()),
            step=self._trained.manifest.step if self._trained else 0,
            latency=put(folder, "latency", "json", table.as_bytes()) if table else None,
            prior=put(folder, "priors", "json", prior.as_bytes()) if prior else None,
        )
        return Run.create(folder, manifest)
