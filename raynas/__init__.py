"""Neural architecture search: data and a budget in, a Pareto front of networks out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raynas import sliced as sliced
    from raynas import tune as tune
    from raynas import zoo as zoo
    from raynas.api import dry_run as dry_run
    from raynas.api import load as load
    from raynas.api import resume as resume
    from raynas.api import retrain as retrain
    from raynas.api import search as search
    from raynas.api import search_from as search_from
    from raynas.api import write_report as write_report
    from raynas.cluster.start import connect as connect
    from raynas.errors import RaynasError as RaynasError
    from raynas.evaluation import evaluate as evaluate
    from raynas.exports.loading import load_network as load_network
    from raynas.exports.writing import export as export
    from raynas.priors import make_prior as make_prior
    from raynas.pruning.elastic import elastic as elastic
    from raynas.searchers.protocol import Searcher as Searcher
    from raynas.searchers.protocol import SearchProblem as SearchProblem
    from raynas.supernet.cell import Cell as Cell
    from raynas.supernet.cell import Zero as Zero
    from raynas.supernet.choice import Choice as Choice
    from raynas.supernet.dim import Dim as Dim
    from raynas.supernet.supernet import Supernet as Supernet
    from raynas.tasks.task import Task as Task

# Imported on first use: torch alone takes over a second, which `raynas --help` should not pay.
_HOMES = {
    "Cell": "supernet.cell",
    "Choice": "supernet.choice",
    "Dim": "supernet.dim",
    "RaynasError": "errors",
    "SearchProblem": "searchers.protocol",
    "Searcher": "searchers.protocol",
    "Supernet": "supernet.supernet",
    "Task": "tasks.task",
    "Zero": "supernet.cell",
    "connect": "cluster.start",
    "dry_run": "api",
    "elastic": "pruning.elastic",
    "evaluate": "evaluation",
    "export": "exports.writing",
    "load": "api",
    "load_network": "exports.loading",
    "make_prior": "priors",
    "resume": "api",
    "retrain": "api",
    "search": "api",
    "search_from": "api",
    "write_report": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("sliced", "tune", "zoo"):
        return import_module(f"raynas.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'raynas' has no attribute {name!r}")
    return getattr(import_module(f"raynas.{_HOMES[name]}"), name)
