"""The `raynas` command. Each subcommand imports what it needs, so that `--help` is quick."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from raynas.errors import RaynasError

if TYPE_CHECKING:
    from raynas.pipeline.result import Result

app = typer.Typer(
    help="Neural architecture search: labelled images and a budget in, a Pareto front out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunFolder = Annotated[str, Argument(help="The run's folder.")]
Address = Annotated[
    str | None, Option(help="A Ray cluster, or 'auto'. Default: a private Ray on this machine.")
]
SpaceName = Annotated[
    str | None,
    Option(
        help="nasbench-macro (the default), nasbench201, shufflenetv2, shufflenetv2+, mobilenetv2, "
        "mobilenetv2+, or file.py:function."
    ),
]
SameSpace = Annotated[
    str | None, Option(help="The run's space as file.py:function, if it cannot be found.")
]


@app.command()
def search(
    file: Annotated[Path | None, Argument(help="Settings as YAML; options override them.")] = None,
    *,
    out: Annotated[str, Option(help="A new folder for the run.")],
    data: Annotated[
        str | None,
        Option(help="Class folders, Parquet, digits, cifar10, cifar100 or fashion-mnist."),
    ] = None,
    space: SpaceName = None,
    limit: Annotated[
        list[str] | None, Option(help="macs=50M, params=1M or latency=5ms. Repeatable.")
    ] = None,
    objective: Annotated[
        list[str] | None,
        Option(
            help="Beside accuracy: macs (the default), params, latency, file.py:function, or "
            "'accuracy' alone. Repeatable."
        ),
    ] = None,
    method: Annotated[
        str | None, Option(help="pdnas (the default), or spos: no shrinking.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Of supernet training. Default: 60.")] = None,
    seed: Annotated[
        int | None, Option(help="Decides the splits and every draw. Default: 0.")
    ] = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="Any setting, such as scale.width=16. Repeatable.")
    ] = None,
) -> None:
    """Train a supernet, search it, and print the front."""
    with _resumable(out):
        from raynas.pipeline.api import start
        from raynas.pipeline.inputs import Passed
        from raynas.pipeline.settings import parse_settings
        from raynas.pipeline.settings_file import read_settings

        options = {
            "data": data,
            "space": space,
            "limits": _pairs("--limit", limit),
            "objectives": ",".join(objective) if objective else None,
            "method": method,
            "training.epochs": epochs,
            "seed": seed,
        }
        given = {name: value for name, value in options.items() if value is not None}
        settings = parse_settings(
            read_settings(file) if file else {}, given, _pairs("--set", assignments)
        )
        result = start(settings, out, Passed(), address=address)
    _show(result)


@app.command()
def resume(
    run: RunFolder,
    space: SameSpace = None,
    data: Annotated[str | None, Option(help="The run's images, if they have moved.")] = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="A cluster setting, such as cluster.threads=4. Repeatable."),
    ] = None,
) -> None:
    """Finish an interrupted run, and print the front."""
    with _resumable(run):
        from raynas.pipeline import api

        cluster = {}
        for name, value in _pairs("--set", assignments).items():
            if not name.startswith("cluster."):
                raise RaynasError(f"{name} cannot change within a run; only cluster settings can")
            cluster[name.removeprefix("cluster.")] = value
        result = api.resume(run, space, data=data, cluster=cluster, address=address)
    _show(result)


@app.command()
def export(
    run: RunFolder,
    network: Annotated[int, Option(help="Its number on the front; 0 is the most accurate.")] = 0,
    out: Annotated[
        Path | None, Option(help="A new .pt2 file. Default: in the run's exports/.")
    ] = None,
    space: SameSpace = None,
) -> None:
    """Save a network of the front as a torch.export program, which loads without raynas."""
    from raynas.pipeline.api import load
    from raynas.pipeline.export import export_network

    print(export_network(load(run, space), network, out))


@app.command()
def latency(
    *,
    out: Annotated[Path | None, Option(help="A new .json file for the table.")] = None,
    shape: Annotated[
        str, Option(help="Of the search's images, as channels x height x width.")
    ] = "3x224x224",
    classes: Annotated[int, Option(help="In the search's data.", min=2)] = 1000,
    space: SpaceName = None,
    check: Annotated[
        str | None, Option(help="A finished run: time its front here, and write no table.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="A scale or latency setting, such as latency.threads=4. Repeatable."),
    ] = None,
) -> None:
    """Time a space's options on this machine, for a search on another."""
    from raynas.pipeline.timing import time_run, write_table

    changes = _pairs("--set", assignments)
    if check and not out:
        for index, (predicted, measured) in enumerate(time_run(check, space, changes)):
            expected = f", and {predicted:.3g} ms by the run's table" if predicted else ""
            print(f"Network {index}: {measured:.3g} ms here{expected}")
    elif out and not check:
        write_table(out, shape, classes, changes | ({"space": space} if space else {}))
        print(f"Search with it by: --set latency.table={shlex.quote(str(out))}")
    else:
        raise RaynasError("give either --out TABLE.json or --check RUN")


@app.command()
def status(run: RunFolder) -> None:
    """Say what a run is doing: its stage, workers, throughput and retries."""
    from raynas.store.status import run_status

    for name, value in run_status(run).items():
        print(f"{name:<15} {value}")


def _pairs(option: str, assignments: list[str] | None) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise RaynasError(f"{option} takes NAME=VALUE, not {assignment!r}")
        if pairs.setdefault(name, value) != value:
            raise RaynasError(f"{option} gives {name} twice, as {pairs[name]} and {value}")
    return pairs


@contextmanager
def _resumable(run: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        from raynas.store.folder import Folder

        folder = Folder(run)
        saved = folder.list("manifests")
        advice = (
            f"Continue with: raynas resume {shlex.quote(folder.location)}"
            if saved
            else "No run was written."
        )
        print(f"Interrupted. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def _show(result: "Result") -> None:
    from raynas.pipeline.display import front_table, plain_console

    console = plain_console()
    console.print(
        "\nThe front, on the validation images, with weights inherited from the supernet:"
    )
    console.print(front_table(result.front))
    if result.test_accuracy is not None:
        console.print(f"Network 0 scores {result.test_accuracy:.1%} on the test split.")
    print(f"Export it with: raynas export {shlex.quote(result.run.folder.location)}")


def main() -> None:
    try:
        app()
    except RaynasError as error:
        sys.exit(f"raynas: {error}")
