"""The commands on a run that exists."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from raynas.cli.options import Address, MovedData, RunFolder, SameSpace, pairs
from raynas.cli.output import resumable, show_result
from raynas.errors import RaynasError


def retrain(
    run: RunFolder,
    network: Annotated[
        int | None, Option(help="Its number on the front. Default: the run's best network.")
    ] = None,
    architecture: Annotated[
        str | None, Option(help="Any of the run's space: JSON, a genotype, or a file of one.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Default: twice the run's.")] = None,
    out: Annotated[str | None, Option(help="A new folder. Default: within the run's.")] = None,
    space: SameSpace = None,
    data: MovedData = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="Such as training.batch=256 or scale.width=64. Repeatable."),
    ] = None,
) -> None:
    """Train one architecture to the end from its initial weights, and test it."""
    if network is not None and architecture:
        raise RaynasError("give --network or --architecture, not both")
    with resumable(out, "Run the same command again to continue."):
        from raynas import api
        from raynas.request.settings import as_arguments

        changes = as_arguments(
            {"space": space, "data": data},
            {} if epochs is None else {"training.epochs": epochs},
            pairs("--set", assignments),
        )
        result = api.retrain(run, architecture or network, **changes, out=out, address=address)
    show_result(result)


def export(
    run: RunFolder,
    network: Annotated[
        int | None,
        Option(help="Its number on the front. Default: the run's best network."),
    ] = None,
    format: Annotated[
        str | None, Option(help="pt2 (torch.export, the default), safetensors or onnx.")
    ] = None,
    out: Annotated[Path | None, Option(help="A new file. Default: in the run's exports/.")] = None,
    space: SameSpace = None,
) -> None:
    """Save a network with its class names and preprocessing, checked against its outputs."""
    from raynas import api
    from raynas.exports import writing

    result = api.load(run, space)
    file = writing.export(result, network, format=format, out=out)
    chosen = result.best if network is None else result.network(network)
    scored = (
        f"{result.metric.title} of {result.metric.format(chosen.score)} on the validation split"
    )
    for line in (*result.retrainings[1], f"Exported {result.name_of(chosen)}, with {scored}, to:"):
        print(line, file=sys.stderr, flush=True)
    print(file, flush=True)
    if result.settings.latency.runtime == "onnxruntime" and file.lower().endswith(".onnx"):
        from raynas.timing import time_file

        limit = result.settings.limits.latency
        measured = f"The file takes {time_file(result, file):.3g} ms in onnxruntime on this machine"
        print(measured + (f"; the limit is {limit:.3g} ms." if limit else "."), file=sys.stderr)


def report(run: RunFolder) -> None:
    """Write a finished run's report.html anew: one page, which needs no other file."""
    from raynas.api import write_report

    print(write_report(run))


def status(run: RunFolder) -> None:
    """Say what a run is doing: its stage, workers, throughput and retries."""
    from raynas.store.folder import Folder
    from raynas.store.status import run_status
    from raynas.study.ledger import Ledger, is_study

    if is_study(folder := Folder(run)):
        ledger = Ledger(folder)
        print(f"{len(ledger.results())} of {len(ledger.asked())} rows are done")
        return
    for name, value in run_status(run).items():
        print(f"{name:<15} {value}")
