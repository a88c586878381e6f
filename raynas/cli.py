"""The `raynas` command. Each subcommand imports what it needs, so that `--help` is quick."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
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

_LAYOUTS = (
    "tongji, polyu2, polyu-ms, polyu-3d, halves, or a pattern such as "
    "{identity}_{session}_{sample}.bmp. A CSV manifest needs none."
)

RunFolder = Annotated[str, Argument(help="The run's folder.")]
Address = Annotated[
    str | None, Option(help="A Ray cluster, or 'auto'. Default: a private Ray on this machine.")
]
SpaceName = Annotated[
    str | None,
    Option(
        help="nasbench-macro (the default), nasbench201, darts, shufflenetv2, shufflenetv2+, "
        "mobilenetv2, mobilenetv2+, or file.py:function."
    ),
]
MovedData = Annotated[str | None, Option(help="The run's images, if they have moved.")]
SameSpace = Annotated[
    str | None, Option(help="The run's space as file.py:function, if it cannot be found.")
]


@app.command()
def search(
    file: Annotated[Path | None, Argument(help="Settings as YAML; options override them.")] = None,
    *,
    out: Annotated[str | None, Option(help="A new folder. Default: runs/DATE-TIME.")] = None,
    data: Annotated[
        str | None,
        Option(help="Class folders, Parquet, digits, cifar10, cifar100 or fashion-mnist."),
    ] = None,
    layout: Annotated[str | None, Option(help=f"For a biometric database: {_LAYOUTS}")] = None,
    space: SpaceName = None,
    origin: Annotated[
        str | None, Option("--from", help="A finished run, whose supernet is searched again.")
    ] = None,
    limit: Annotated[
        list[str] | None, Option(help="macs=50M, params=1M or latency=5ms. Repeatable.")
    ] = None,
    objective: Annotated[
        list[str] | None,
        Option(
            help="Beside accuracy: macs (the default), params, latency, file.py:function, or "
            "'accuracy' alone. With --layout, arr or eer replaces accuracy. Repeatable."
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="pdnas (the default), pdnas-paper as published, spos, darts, pc-darts, "
            "map-darts, map-pc-darts, or random."
        ),
    ] = None,
    prior: Annotated[str | None, Option(help="A file from `raynas priors`.")] = None,
    epochs: Annotated[int | None, Option(help="Of supernet training. Default: 60.")] = None,
    time: Annotated[
        str | None, Option(help="For the whole search, such as 20m, in place of --epochs.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show the data, the space and the time that it needs.")
    ] = False,
    confirm: Annotated[
        int | None, Option(help="Finalists to train stand-alone; 0 for none. Default: 10.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="Decides the splits and every draw. Default: 0.")
    ] = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="Any setting, such as scale.width=16. Repeatable.")
    ] = None,
) -> None:
    """Train a supernet, search it, confirm the finalists, and print the front."""
    with _resumable(out := out or _new_folder()):
        from raynas import api
        from raynas.pipeline.display import Display
        from raynas.pipeline.inputs import Passed
        from raynas.pipeline.settings import as_arguments, parse_settings
        from raynas.pipeline.settings_file import read_settings

        options = {
            "data": data,
            "data.layout": layout,
            "space": space,
            "limits": _pairs("--limit", limit) or None,
            "objectives": ",".join(objective) if objective else None,
            "method": method,
            "prior": prior,
            "training.epochs": epochs,
            "confirm.trainings": confirm,
            "seed": seed,
            "time": time,
        }
        given = {name: value for name, value in options.items() if value is not None}
        layers = read_settings(file) if file else {}, given, _pairs("--set", assignments)
        if dry_run:
            if origin:
                raise RaynasError(
                    "--dry-run is for a new search; with --from, --time still applies"
                )
            api.estimate(parse_settings(*layers), Passed(), address, Display(True, stderr=False))
            return
        if origin:
            result = api.search_from(origin, **as_arguments(*layers), out=out, address=address)
        else:
            result = api.start(parse_settings(*layers), out, Passed(), address=address)
    _show(result)


@app.command()
def resume(
    run: RunFolder,
    space: SameSpace = None,
    data: MovedData = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="A cluster setting, such as cluster.threads=4. Repeatable."),
    ] = None,
) -> None:
    """Finish an interrupted run or study, and print its result."""
    with _resumable(run):
        from raynas import api
        from raynas.store.folder import Folder
        from raynas.study.ledger import is_study

        if is_study(Folder(run)):
            from raynas.evaluation import resume_study

            if space or data or assignments:
                raise RaynasError("a study resumes as it was; to change it, run `raynas evaluate`")
            _show_study(resume_study(run, address), run)
            return

        cluster = {}
        for name, value in _pairs("--set", assignments).items():
            if not name.startswith("cluster."):
                raise RaynasError(f"{name} cannot change within a run; only cluster settings can")
            cluster[name.removeprefix("cluster.")] = value
        result = api.resume(run, space, data=data, cluster=cluster, address=address)
    _show(result)


@app.command()
def retrain(
    run: RunFolder,
    network: Annotated[
        int | None, Option(help="Its number on the front. Default: the run's winner.")
    ] = None,
    architecture: Annotated[
        str | None, Option(help="Any of the run's space: JSON, a genotype, or a file of one.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Default: twice the supernet's.")] = None,
    out: Annotated[str | None, Option(help="A new folder. Default: within the run's.")] = None,
    space: SameSpace = None,
    data: MovedData = None,
    address: Address = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="Such as training.batch=256 or scale.width=64. Repeatable."),
    ] = None,
) -> None:
    """Train one architecture to the end from fresh weights, and test it."""
    if network is not None and architecture:
        raise RaynasError("give --network or --architecture, not both")
    with _resumable(out, "Run the same command again to continue."):
        from raynas import api
        from raynas.pipeline.settings import as_arguments

        changes = as_arguments(
            {"space": space, "data": data},
            {} if epochs is None else {"training.epochs": epochs},
            _pairs("--set", assignments),
        )
        result = api.retrain(run, architecture or network, **changes, out=out, address=address)
    _show(result)


@app.command()
def export(
    run: RunFolder,
    network: Annotated[
        int | None,
        Option(help="Its number on the front. Default: the best retraining, or else network 0."),
    ] = None,
    format: Annotated[
        str | None, Option(help="pt2 (torch.export, the default), safetensors or onnx.")
    ] = None,
    out: Annotated[Path | None, Option(help="A new file. Default: in the run's exports/.")] = None,
    space: SameSpace = None,
) -> None:
    """Save a network with its class names and preprocessing, checked against its logits."""
    from raynas.exports import writing

    print(writing.export(run, network, format=format, out=out, space=space))


@app.command()
def report(run: RunFolder) -> None:
    """Write a finished run's report.html anew: one page, which needs no other file."""
    from raynas.api import write_report

    print(write_report(run))


@app.command()
def priors(
    *,
    out: Annotated[Path, Option(help="A new file for the prior.")] = Path("prior.json"),
    data: Annotated[str | None, Option(help="Images to train random probes on.")] = None,
    table: Annotated[Path | None, Option(help="Or a Parquet table of architectures.")] = None,
    origin: Annotated[str | None, Option("--from", help="Or a finished run.")] = None,
    space: Annotated[
        str | None, Option(help="As for search. Default: the run's, or nasbench201.")
    ] = None,
    column: Annotated[str, Option(help="The table's score; higher is better.")] = "accuracy",
    probes: Annotated[
        int | None, Option(help="Paths to train (default: 100), or rows to draw (default: all).")
    ] = None,
    epochs: Annotated[int, Option(help="Of each probe.")] = 12,
    top: Annotated[float, Option(help="The share of the networks, the best, to use.")] = 0.1,
    threshold: Annotated[float, Option(help="Smaller probabilities become 0.")] = 0.1,
    weighted: Annotated[bool, Option(help="Weigh networks by rank, from 1.5 to 0.5.")] = True,
    marginals: Annotated[bool, Option(help="Learn the edges that leave a cell's inputs.")] = True,
    seed: Annotated[int, Option(help="Decides the probes.", min=0)] = 0,
    address: Address = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="A setting of the probes' run. Repeatable.")
    ] = None,
) -> None:
    """Learn which options good networks have, for MAP-DARTS, PDNAS or Tune to start from."""
    with _resumable(None, "Run the same command again to continue."):
        from raynas.pipeline.settings import as_arguments
        from raynas.priors import make_prior

        rule = {"top": top, "threshold": threshold, "weighted": weighted, "marginals": marginals}
        source: dict[str, Any] = {
            "data": data,
            "table": table,
            "run": origin,
            "column": column,
            "space": space,
        }
        source |= {"probes": probes, "epochs": epochs, "seed": seed, "address": address}
        source |= as_arguments(_pairs("--set", assignments))
        likeliest = make_prior(out, rule=rule, **source)
    _show_likeliest(likeliest)
    print(f"Search with it by: --prior {shlex.quote(str(out))}")


@app.command()
def evaluate(
    *,
    data: Annotated[list[str], Option(help="A database's folder or CSV manifest. Repeatable.")],
    model: Annotated[
        list[str],
        Option(
            help="compcode, ordinal, rloc, lldp, palmnet; a network that `raynas zoo` lists, also "
            "as NAME=weights.safetensors; or a search's folder. Repeatable."
        ),
    ],
    out: Annotated[str, Option(help="The study's folder, whose rows are kept.")] = "runs/study",
    layout: Annotated[
        list[str] | None, Option(help=f"{_LAYOUTS} Once, or once for each --data.")
    ] = None,
    protocol: Annotated[
        list[str] | None, Option(help="separate (the default) or mixed. Repeatable.")
    ] = None,
    recipe: Annotated[str, Option(help="How networks are trained: default or paper.")] = "default",
    pretrained: Annotated[bool, Option(help="Use the model hub's weights, where any.")] = True,
    epochs: Annotated[int | None, Option(help="Of each network. Default: 40.")] = None,
    seed: Annotated[int, Option(help="Decides the initial weights and the batches.")] = 0,
    address: Address = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="Such as size=64 or templates=10. Repeatable.")
    ] = None,
) -> None:
    """Compare models on two-session databases, by identification rate and EER."""
    with _resumable(out):
        from raynas import evaluation
        from raynas.pipeline.settings import as_arguments
        from raynas.study.settings import SETTABLE

        settings = as_arguments(
            {"recipe": recipe, "pretrained": pretrained, "seed": seed},
            {} if epochs is None else {"training.epochs": epochs},
            _pairs("--set", assignments),
            known=SETTABLE,
        )
        settings = {f"data.{k}": v for k, v in settings.pop("data", {}).items()} | settings
        protocols = protocol or "separate"
        results = evaluation.evaluate(
            data, model, out=out, layout=layout, protocols=protocols, address=address, **settings
        )
    _show_study(results, out)


@app.command()
def zoo() -> None:
    """List the published networks that `raynas evaluate` can train."""
    from raynas.zoo import MODELS

    for name, model in MODELS.items():
        notes = [
            model.hub and "pretrained",
            model.approximate and f"approximate: {model.approximate}",
        ]
        print(f"{name:<20} {'; '.join(filter(None, notes))}".rstrip())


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
    from raynas.timing import time_run, write_table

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


def _new_folder() -> str:
    return datetime.now().strftime("runs/%Y%m%d-%H%M%S")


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
def _resumable(run: str | None, advice: str = "") -> Iterator[None]:
    """`advice` is for a run whose folder is not known here."""
    try:
        yield
    except KeyboardInterrupt:
        from raynas.store.folder import Folder

        if run:
            folder, advice = Folder(run), "No run was written."
            if folder.list("manifests") or folder.list("requests"):
                advice = f"Continue with: raynas resume {shlex.quote(folder.location)}"
        print(f"Interrupted. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def _show_study(results: Any, out: str) -> None:
    from rich.table import Table

    from raynas.pipeline.display import plain_console
    from raynas.store.folder import Folder
    from raynas.study.tables import tables

    for table in tables(results):
        if not table.name.startswith("tar"):
            shown = Table(*table.cells[0], box=None)
            for row in table.cells[1:]:
                shown.add_row(*row)
            plain_console().print(f"\n{table.title}", shown)
    print(f"The report: {Folder(out).location_of('report.html')}")


def _show_likeliest(architectures: list[tuple[dict[str, str], float]]) -> None:
    from raynas.space.genotypes import Genotype

    print("The most probable architectures:")
    for architecture, probability in architectures[:5]:
        print(f"{probability:9.3g}  {Genotype.of(architecture) or ' '.join(architecture.values())}")


def _show(result: "Result") -> None:
    from raynas.pipeline.display import front_table, plain_console
    from raynas.pipeline.verdicts import verdicts

    console, folder = plain_console(), result.run.folder
    if result.decoded:
        _show_likeliest(result.decoded)
    console.print("\nOn the validation images:")
    console.print(front_table(result.front, result.settings.scoring.title))
    for line in verdicts(result):
        print(line)
    if result.winner.genotype:
        print(f"The winner: {result.winner.genotype}")
    elif result.winner != result.best:
        print(f"The winner's options: {' '.join(result.winner.architecture.values())}")
    if result.test_accuracy is not None:
        print(f"Network 0 scores {result.test_accuracy:.1%} on the test split.")
    print(f"The report: {folder.location_of('report.html')}")
    if not result.settings.architecture:
        print(f"Train the winner to the end with: raynas retrain {shlex.quote(folder.location)}")
    print(f"Export with: raynas export {shlex.quote(folder.location)}")


def main() -> None:
    try:
        app()
    except RaynasError as error:
        sys.exit(f"raynas: {error}")
