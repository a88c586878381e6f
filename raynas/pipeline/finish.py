"""The end of a run: its front is fixed and stored, and only then are the test images read."""

import copy
import json

import pyarrow as pa

from raynas.cluster.failures import fetch
from raynas.cluster.workers import Workers
from raynas.data.splits import TEST, VALIDATION
from raynas.engine.checks import outputs_of
from raynas.engine.device import Arrays, to_tensors
from raynas.engine.metrics import chance
from raynas.engine.trainer import weights_of
from raynas.pipeline.front import inherited_front, read_front, time_front
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.record import Record, score_columns
from raynas.pipeline.result import assemble, statistics_prefix
from raynas.pipeline.settings import Settings
from raynas.store.run import parquet_bytes, put_arrays, put_table


def finish(record: Record, settings: Settings, inputs: Inputs, workers: Workers) -> None:
    run, dataset, supernet = record.run, inputs.dataset, copy.deepcopy(inputs.supernet)
    if inputs.latency and inputs.latency.is_local():
        record.commit(timings=time_front(run, settings, inputs.supernet, inputs.latency))
    statistics = _rescore(record, settings, workers)
    if settings.is_one_shot:
        supernet.load_state_dict(to_tensors(weights_of(run.arrays(run.manifest.checkpoint))))
    front, outputs = read_front(run, settings), {}
    for row in front.to_pylist():
        architecture = json.loads(row["architecture"])
        own = run.arrays(row["file"]) if row["file"] else None
        network = assemble(supernet, settings, architecture, own, statistics)
        outputs[statistics_prefix(architecture) + row["weights"]] = outputs_of(
            network, dataset.shape
        )

    metric, tested = settings.scoring.metric, {}
    guesses = {"validation": chance(metric, dataset.split(VALIDATION).labels)}
    if len(test := dataset.split(TEST)):
        [best] = front[:1].to_pylist()
        path = record.space.path(json.loads(best["architecture"]))
        weights = best["file"] and run.arrays(best["file"])
        templates = dataset.images[(dataset.splits < TEST) & settings.scoring.matches]
        score = fetch(workers.trainers[0].test.remote(path, weights, test, templates))
        tested = {"test_accuracy": score.accuracy, "test_standard_error": score.standard_error}
        guesses["test"] = chance(metric, test.labels)
    run.folder.write("front.parquet", parquet_bytes(front.drop_columns("file")))
    record.commit(
        statistics=put_arrays(run.folder, "statistics", statistics),
        network_outputs=put_arrays(run.folder, "outputs", outputs),
        chance=guesses,
        **tested,
    )


def _rescore(record: Record, settings: Settings, workers: Workers) -> Arrays:
    """Score the inherited front as the finalists were scored, so that the two can be compared.

    Return those networks' batch-norm statistics.
    """
    run = record.run
    texts = inherited_front(run, settings, run.manifest.timings)["architecture"].to_pylist()
    if not texts:
        return {}
    paths = [record.space.path(json.loads(text)) for text in texts]
    scores, measured = zip(*workers.rescore(paths), strict=True)
    table = pa.table(
        {"architecture": texts, **score_columns(record.space, paths, scores, record.own)}
    )
    record.commit(rescored=put_table(run.folder, "rescored", table))
    return {
        statistics_prefix(json.loads(text)) + name: array
        for text, arrays in zip(texts, measured, strict=True)
        for name, array in arrays.items()
    }
