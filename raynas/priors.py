"""`raynas priors`: a prior from a benchmark's table, from a run, or from short probe trainings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raynas import api
from raynas.api import Location
from raynas.errors import RaynasError, suggest
from raynas.inputs.spaces import SpaceLike, build_supernet
from raynas.request.settings import merged
from raynas.results.result import Result
from raynas.schema import validated
from raynas.seeds import stream
from raynas.space.notation import parse_architecture
from raynas.space.priors import Prior, PriorSettings
from raynas.space.probable import Probable
from raynas.space.space import Architecture, Space
from raynas.store.folder import Folder
from raynas.store.rows import Tables

_ARCHITECTURE_COLUMNS = ("architecture", "arch", "genotype")

Likeliest = list[tuple[Architecture, float]]


def make_prior(
    out: Location,
    space: SpaceLike | None = None,
    *,
    table: Location | None = None,
    column: str = "accuracy",
    run: Location | Result | None = None,
    data: Any = None,
    probes: int | None = None,
    epochs: int = 12,
    seed: int = 0,
    rule: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Likeliest:
    """Write a prior to the new file `out`, and return its five most probable architectures.

    Args:
        space: Default: the run's, or "nasbench201".
        table: A Parquet file of architectures, with a `column` in which higher is better.
        run: A finished run: its supernet's last scores, or else its stand-alone trainings.
        data: Images to train random paths on, for `epochs` each. That is a run beside `out`, which
            the same call resumes.
        probes: How many paths are trained (100), or rows of the table drawn (all).
        rule: `top`, `weighted`, `threshold` and `marginals`.
        settings: As for `raynas.search`, for the probes; with a table, only `scale`.
    """
    file, parsed = Path(out).expanduser(), validated(PriorSettings, rule or {})
    if sum(source is not None for source in (table, run, data)) != 1:
        raise RaynasError("give one source of networks: --table, --from RUN, or --data for probes")
    if file.exists():
        raise RaynasError(f"{file} exists; name a new file")
    if probes is not None and probes < 2:
        raise RaynasError(f"probes={probes} are too few to rank; use 2 or more")
    settings = merged(settings)
    if data is None and (
        idle := settings.keys() - {"scale" if table else "", "address", "progress"}
    ):
        raise RaynasError(f"{min(idle)} only applies to probes, which need --data")
    if table is not None:
        scale = settings.get("scale", {})
        within = build_supernet(space or "nasbench201", scale, (3, 32, 32), 10, 0).space
        paths, scores = _from_table(Path(table).expanduser(), column, within, probes, seed)
        source = f"by {column} in {Path(table).name}"
    else:
        if run is None:
            plan = {"confirm": {"trainings": probes or 100, "epochs": epochs}, "seed": seed}
            run = _probe(file, space or "nasbench201", data, merged(plan, settings))
        within, paths, scores = _from_run(result := api.load(run, space))
        source = f"of the run {result.run.folder.name}"
    prior = Prior.of(within, paths, scores, parsed, f"{len(paths):,} networks {source}")
    Folder(file.parent).create(file.name, prior.as_bytes())
    return [(within.architecture(path), p) for path, p in Probable(within, prior).best(5)]


def _probe(file: Path, space: SpaceLike, data: Any, settings: dict[str, Any]) -> Result:
    folder = file.with_name(f"{file.stem}-probes")
    return api.search_or_resume(space, data, out=folder, **merged(settings, {"method": "random"}))


def _from_run(result: Result) -> tuple[Space, list[Any], np.ndarray]:
    manifest = result.run.manifest
    scored = Tables(result.metric).inherited(result.run, manifest.evaluations)
    rows = [row for row in scored if row.step == manifest.step] or result.finalists
    if len(rows) < 2:
        raise RaynasError(f"{result.run.folder.location} scored one network, too few to rank")
    space = result.supernet.space
    paths = [space.path(row.architecture) for row in rows]
    return space, paths, np.array([row.score.merit for row in rows])


def _from_table(
    file: Path, column: str, space: Space, count: int | None, seed: int
) -> tuple[list[Any], np.ndarray]:
    try:
        parquet = pq.ParquetFile(file)
        names = parquet.schema_arrow.names
        if not (key := next((name for name in _ARCHITECTURE_COLUMNS if name in names), None)):
            raise RaynasError(f"{file} needs a column named {' or '.join(_ARCHITECTURE_COLUMNS)}")
        if column not in names:
            raise RaynasError(f"{file} has no column {column!r}; {suggest(column, names)}")
        table = parquet.read([key, column])
        scores = table[column].cast(pa.float64()).to_numpy()
    except (pa.ArrowException, OSError) as error:
        raise RaynasError(f"cannot read {column!r} from {file} as Parquet: {error}") from None
    rows = np.flatnonzero(np.isfinite(scores))
    if len(rows) < (count or 2):
        raise RaynasError(f"{file} has {len(rows)} rows with {column}, not {count or 2} or more")
    rows = stream(seed, "probes").permutation(rows)[:count]
    paths = []
    for row, text in zip(rows, table[key].take(rows).to_pylist(), strict=True):
        try:
            paths.append(space.path(parse_architecture(str(text), space)))
        except RaynasError as error:
            raise RaynasError(f"row {row} of {file} does not fit --space: {error}") from None
    return paths, scores[rows]
