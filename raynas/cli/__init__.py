"""The `raynas` command. Each subcommand imports what it needs, so that `--help` is quick."""

import gc
import sys

import typer

from raynas.cli.results import export, report, retrain, status
from raynas.cli.searching import latency, priors, resume, search
from raynas.cli.studies import evaluate, zoo
from raynas.errors import RaynasError

app = typer.Typer(
    help="Neural architecture search: data and a budget in, a Pareto front out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (search, resume, status, retrain, export, report, latency, priors, evaluate, zoo):
    app.command()(command)


def main() -> None:
    # torch and Ray bring half a million objects, which the collector would walk again and again
    # during their import, and once more at the exit.
    gc.set_threshold(100_000)
    try:
        app()
    except RaynasError as error:
        sys.exit(f"raynas: {error}")
    finally:
        gc.freeze()
