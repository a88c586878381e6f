"""What the commands print."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from raynas.results.result import Result


@contextmanager
def resumable(run: str | None, advice: str = "") -> Iterator[None]:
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


def show_result(result: "Result") -> None:
    from raynas.pipeline.display import plain_console
    from raynas.results.verdicts import verdicts

    console, folder = plain_console(), result.run.folder
    if result.decoded:
        show_likeliest(result.decoded)
    before = ", before the final fit on it" * result.settings.elastic.refit
    console.print(f"\nOn the validation split{before}:")
    console.print(_front_table(result))
    for line in verdicts(result):
        print(line)
    if result.best.genotype:
        print(f"Its cells: {result.best.genotype}")
    print(f"The report: {folder.location_of('report.html')}")
    if not (result.settings.architecture or result.settings.has_baseline):
        print(
            f"Train the best network to the end with: raynas retrain {shlex.quote(folder.location)}"
        )
    print(f"Export with: raynas export {shlex.quote(folder.location)}")


def _front_table(result: "Result") -> Any:
    from rich.table import Table

    from raynas.space.limits import format_quantity

    first, metric = result.front[0], result.metric
    timed = [name for name in ("latency", "measured_latency") if getattr(first, name)]
    headings = [name.replace("_latency", "") for name in timed]
    table = Table(
        "#", metric.title, "MACs", "params", *headings, *first.objectives, "weights", box=None
    )
    table.add_column("options", overflow="fold")
    for index, network in enumerate(result.front):
        table.add_row(
            str(index),
            metric.format(network.score, network.standard_error),
            format_quantity(network.macs),
            format_quantity(network.params),
            *(f"{getattr(network, name):.3g}ms" for name in timed),
            *(f"{value:.4g}" for value in network.objectives.values()),
            network.weights,
            _options(network.architecture, result.settings.is_elastic),
        )
    return table


def _options(architecture: dict[str, str], is_elastic: bool) -> str:
    """A pretrained model's dozens of widths are left to the report."""
    options = list(architecture.values())
    if not is_elastic:
        return " ".join(options)
    facts = [f"{architecture['resolution']} pixels high"] if "resolution" in architecture else []
    return ", ".join([*facts, f"{options.count('skip')} blocks skipped"])


def show_likeliest(architectures: list[tuple[dict[str, str], float]]) -> None:
    from raynas.space.genotypes import Genotype

    print("The most probable architectures:")
    for architecture, probability in architectures[:5]:
        print(f"{probability:9.3g}  {Genotype.of(architecture) or ' '.join(architecture.values())}")


def show_study(results: Any, out: str) -> None:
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
