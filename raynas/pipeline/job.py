"""One driver's part of a run: its checked inputs, and its actors, started anew when one is lost."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np
import pyarrow as pa
import ray

from raynas.cluster.actors import ScoringJob
from raynas.cluster.failures import Lost, Regroup, fetch
from raynas.cluster.layout import resolve
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.shipping import serialise
from raynas.cluster.start import connect
from raynas.cluster.workers import Blueprint, Workers
from raynas.data.dataset import Dataset
from raynas.data.splits import SPLIT_NAMES, TEST, TRAIN
from raynas.engine.device import to_arrays
from raynas.engine.scorer import default_block
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.pipeline.record import Record
from raynas.pipeline.settings import Settings
from raynas.pipeline.stages import Pipeline, stage_bounds
from raynas.space.limits import Feasible, format_quantity
from raynas.store.folder import Folder
from raynas.store.run import Manifest, Run, put_arrays, put_table
from raynas.supernet.supernet import Supernet

_MOST_LOSSES = 8  # in a row, with nothing saved between them


class Job:
    def __init__(
        self, settings: Settings, dataset: Dataset, supernet: Supernet, display: Display
    ) -> None:
        self._settings, self._dataset = settings, dataset
        self._supernet, self._display = supernet, display
        self._train = dataset.split(TRAIN)
        self._bounds = stage_bounds(settings, len(self._train))
        self._feasible = feasible = Feasible(supernet.space, settings.limits)
        self._scoring_images = settings.scoring.images(dataset, settings.seed)
        supernet.normalize.fit(self._scoring_images[0].pixels)
        display.say(f"Data: {dataset.describe()}")
        display.say(
            f"Space: {supernet.space.size:,} paths of {format_quantity(feasible.smallest[0])} to "
            f"{format_quantity(feasible.largest[0])} MACs"
        )

    @contextmanager
    def connected(self, address: str | None) -> Iterator[None]:
        """Join or start Ray, and settle the settings that depend on the cluster."""
        with connect(address) as private:
            settings, shape = self._settings, self._dataset.shape
            batch = min(settings.training.batch, len(self._train))
            cluster = resolve(settings.cluster, batch, can_grow=not private)
            block = settings.scoring.block or default_block(shape, cluster.device)
            self._settings = settings.changed(
                {"cluster": cluster.model_dump(), "data.size": shape[1:], "scoring.block": block}
            )
            yield

    def create_run(self, folder: Folder) -> Run:
        dataset = self._dataset
        splits = pa.table({"name": dataset.names, "split": np.take(SPLIT_NAMES, dataset.splits)})
        manifest = Manifest(
            settings=self._settings.model_dump(mode="json"),
            shape=dataset.shape,
            classes=dataset.classes,
            data_fingerprint=dataset.fingerprint(),
            space_fingerprint=self._supernet.fingerprint(),
            splits=put_table(folder, "splits", splits),
            checkpoint=put_arrays(folder, "checkpoints", to_arrays(self._supernet.state_dict())),
        )
        return Run.create(folder, manifest)

    def complete(self, run: Run) -> None:
        record, images, losses = Record(run, self._supernet.space), ray.put(self._train), 0
        settings = self._settings
        discriminator = RemoteDiscriminator(
            record.space, settings.discriminator, settings.seed, record.scores
        )
        with self._display, closing(discriminator):
            while run.manifest.statistics is None:
                before = run.manifest.step, run.manifest.evaluations
                try:
                    self._attempt(record, images, discriminator)
                except Regroup as cause:
                    record.commit()
                    stuck = before == (run.manifest.step, run.manifest.evaluations)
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

    def _attempt(
        self, record: Record, images: ray.ObjectRef, discriminator: RemoteDiscriminator
    ) -> None:
        run, settings, cluster = record.run, self._settings, self._settings.cluster
        assert cluster.threads
        job = ScoringJob(
            serialise(self._supernet),
            *self._scoring_images,
            settings.scoring,
            cluster.device,
            cluster.threads,
        )
        workers = Workers(
            Blueprint(cluster, ray.put(job), images, settings.training, settings.seed)
        )
        try:
            workers.start(
                run.manifest.step, run.arrays(run.manifest.checkpoint), self._display.waiting
            )
            training, scoring = fetch(workers.trainers[0].precisions.remote())
            self._settings = settings.changed(
                {"training.precision": training, "scoring.precision": scoring}
            )
            if run.manifest.settings != (resolved := self._settings.model_dump(mode="json")):
                run.commit(settings=resolved)
            self._display.say(
                f"Trainers: {len(workers.trainers)}, each with {cluster.slot()}, training in "
                f"{training} and scoring in {scoring}"
            )
            pipeline = Pipeline(
                record,
                self._settings,
                self._bounds,
                self._feasible,
                workers,
                discriminator,
                self._display,
            )
            try:
                pipeline.complete(self._dataset.split(TEST))
            except KeyboardInterrupt:
                with suppress(Lost):
                    pipeline.save()
                raise
        finally:
            workers.stop()
