"""One sitting of a run: its checked inputs, its actors, and what is saved if it is cut short."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa

from raynas.cluster.actors import ScoringJob
from raynas.cluster.layout import resolve
from raynas.cluster.shipping import serialise
from raynas.cluster.start import connect
from raynas.cluster.workers import Workers, fetch
from raynas.data.dataset import Dataset
from raynas.data.splits import SPLIT_NAMES, TEST, TRAIN
from raynas.engine.device import to_arrays
from raynas.engine.scorer import default_block
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.pipeline.settings import Settings
from raynas.pipeline.stages import Pipeline, stage_bounds
from raynas.space.limits import Feasible, format_quantity
from raynas.store.folder import Folder
from raynas.store.run import Manifest, Run, put_arrays, put_table
from raynas.supernet.supernet import Supernet


class Job:
    def __init__(
        self, settings: Settings, dataset: Dataset, supernet: Supernet, display: Display
    ) -> None:
        self.settings, self._dataset = settings, dataset
        self._supernet, self._display = supernet, display
        self._train = dataset.split(TRAIN)
        self._bounds = stage_bounds(settings, len(self._train))
        self._feasible = feasible = Feasible(supernet.space, settings.limits)
        self._calibration, self._validation = settings.scoring.images(dataset, settings.seed)
        supernet.normalize.fit(self._calibration.pixels)
        display.say(f"Data: {dataset.describe()}")
        display.say(
            f"Space: {supernet.space.size:,} paths of {format_quantity(feasible.smallest[0])} to "
            f"{format_quantity(feasible.largest[0])} MACs"
        )

    @contextmanager
    def workers(self, address: str | None) -> Iterator[Workers]:
        """The run's actors. `self.settings` then holds whatever was left to decide."""
        with connect(address):
            settings = self.settings
            cluster = resolve(settings.cluster, min(settings.training.batch, len(self._train)))
            assert cluster.threads
            job = ScoringJob(
                serialise(self._supernet),
                self._calibration,
                self._validation,
                settings.scoring,
                cluster.device,
                cluster.threads,
            )
            workers = Workers(
                cluster,
                job,
                self._train,
                settings.training,
                self._supernet.space,
                settings.discriminator,
                settings.seed,
            )
            try:
                training, scoring = fetch(workers.trainers[0].precisions.remote())
                self.settings = settings.changed(
                    {
                        "cluster": cluster.model_dump(),
                        "data.size": self._dataset.shape[1:],
                        "training.precision": training,
                        "scoring.precision": scoring,
                        "scoring.block": settings.scoring.block
                        or default_block(self._dataset.shape, cluster.device),
                    }
                )
                self._display.say(
                    f"Trainers: {cluster.trainers} on {cluster.device} with {cluster.threads} "
                    f"threads, training in {training} and scoring in {scoring}"
                )
                yield workers
            finally:
                workers.stop()

    def create_run(self, folder: Folder) -> Run:
        dataset = self._dataset
        splits = pa.table({"name": dataset.names, "split": np.take(SPLIT_NAMES, dataset.splits)})
        manifest = Manifest(
            settings=self.settings.model_dump(mode="json"),
            shape=dataset.shape,
            classes=dataset.classes,
            data_fingerprint=dataset.fingerprint(),
            space_fingerprint=self._supernet.fingerprint(),
            splits=put_table(folder, "splits", splits),
            checkpoint=put_arrays(folder, "checkpoints", to_arrays(self._supernet.state_dict())),
        )
        return Run.create(folder, manifest)

    def complete(self, run: Run, workers: Workers) -> None:
        workers.start(run.manifest.step, run.arrays(run.manifest.checkpoint))
        with self._display:
            pipeline = Pipeline(
                run, self.settings, self._bounds, self._feasible, workers, self._display
            )
            try:
                pipeline.complete(self._dataset.split(TEST))
            except KeyboardInterrupt:
                pipeline.save()
                raise
            except RaynasError:  # the weights may be lost or spoilt, but the scores stand
                with suppress(RaynasError):
                    pipeline.record.commit()
                raise
