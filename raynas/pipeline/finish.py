"""The end of a run: its front is fixed and stored, and only then are the test images read."""

import json

import numpy as np

from raynas.cluster.failures import fetch
from raynas.cluster.workers import Workers
from raynas.data.splits import TEST
from raynas.pipeline.front import read_front, time_front
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.record import Record
from raynas.pipeline.result import statistics_prefix
from raynas.pipeline.settings import Settings
from raynas.store.run import parquet_bytes, put_arrays


def finish(record: Record, settings: Settings, inputs: Inputs, workers: Workers) -> None:
    run, trainer = record.run, workers.trainers[0]
    if inputs.latency and inputs.latency.is_local():
        record.commit(timings=time_front(run, settings, inputs.supernet, inputs.latency))
    front = read_front(run, settings)
    rows, statistics = front.to_pylist(), dict[str, np.ndarray]()
    for row in rows:
        architecture = json.loads(row["architecture"])
        row["path"] = record.space.path(architecture)
        if row["file"] is None:
            arrays = fetch(trainer.statistics.remote(row["path"]))
            statistics |= {statistics_prefix(architecture) + name: x for name, x in arrays.items()}
    tested = None
    if len(test := inputs.dataset.split(TEST)):
        weights = rows[0]["file"] and run.arrays(rows[0]["file"])
        first_session = (inputs.dataset.splits < TEST) & settings.scoring.matches
        templates = inputs.dataset.images[first_session]
        tested = fetch(trainer.test.remote(rows[0]["path"], weights, test, templates))
    run.folder.write("front.parquet", parquet_bytes(front.drop_columns("file")))
    record.commit(statistics=put_arrays(run.folder, "statistics", statistics), test_accuracy=tested)
