"""The commands that start or continue a search, or prepare one."""

import shlex
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Argument, Option

from raynas.cli.options import (
    LAYOUTS,
    SPACES,
    Address,
    MovedData,
    RunFolder,
    SameSpace,
    new_folder,
    pairs,
)
from raynas.cli.output import resumable, show_likeliest, show_result, show_study
from raynas.errors import RaynasError


def search(
    file: Annotated[Path | None, Argument(help="Settings as YAML; options override them.")] = None,
    *,
    out: Annotated[str | None, Option(help="A new folder. Default: runs/DATE-TIME.")] = None,
    data: Annotated[
        str | None,
        Option(help="Class folders, CSV, Parquet, digits, cifar10, cifar100 or fashion-mnist."),
    ] = None,
    task: Annotated[
        str | None,
        Option(
            help="classification (the default), regression, multilabel, segmentation, or "
            "file.py:task."
        ),
    ] = None,
    layout: Annotated[str | None, Option(help=f"For a biometric database: {LAYOUTS}")] = None,
    space: Annotated[str | None, Option(help=f"auto (the default), {SPACES}")] = None,
    pretrained: Annotated[
        bool | None, Option(help="Whether auto and timm:NAME download weights. Default: they do.")
    ] = None,
    origin: Annotated[
        str | None, Option("--from", help="A finished run, whose supernet is searched again.")
    ] = None,
    limit: Annotated[
        list[str] | None, Option(help="macs=50M, macs=25%, params=1M or latency=5ms. Repeatable.")
    ] = None,
    objective: Annotated[
        list[str] | None,
        Option(
            help="Beside the score: macs (the default), params, latency, file.py:function, or "
            "'score' alone. With --layout, arr or eer replaces accuracy. Repeatable."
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
    epochs: Annotated[
        int | None,
        Option(help="Of the first finalist, or in a fixed space the supernet (default: 60)."),
    ] = None,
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
    """Find and train the best networks within the limits, and print the front."""
    began = monotonic()  # the imports are part of --time
    with resumable(out := out or new_folder()):
        from raynas import api
        from raynas.inputs.loading import Passed
        from raynas.pipeline.display import Display
        from raynas.request.files import read_settings
        from raynas.request.settings import as_arguments, parse_settings

        options = {
            "data": data,
            "task": task,
            "data.layout": layout,
            "space": space,
            "pretrained": pretrained,
            "limits": pairs("--limit", limit) or None,
            "objectives": ",".join(objective) if objective else None,
            "method": method,
            "prior": prior,
            "training.epochs": epochs,
            "confirm.trainings": confirm,
            "seed": seed,
            "time": time,
        }
        given = {name: value for name, value in options.items() if value is not None}
        layers = read_settings(file) if file else {}, given, pairs("--set", assignments)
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
            result = api.start(parse_settings(*layers), out, Passed(), address=address, began=began)
    show_result(result)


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
    with resumable(run):
        from raynas import api
        from raynas.store.folder import Folder
        from raynas.study.ledger import is_study

        if is_study(Folder(run)):
            from raynas.evaluation import resume_study

            if space or data or assignments:
                raise RaynasError("a study resumes as it was; to change it, run `raynas evaluate`")
            show_study(resume_study(run, address), run)
            return

        cluster = {}
        for name, value in pairs("--set", assignments).items():
            if not name.startswith("cluster."):
                raise RaynasError(f"{name} cannot change within a run; only cluster settings can")
            cluster[name.removeprefix("cluster.")] = value
        result = api.resume(run, space, data=data, cluster=cluster, address=address)
    show_result(result)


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
    with resumable(None, "Run the same command again to continue."):
        from raynas.priors import make_prior
        from raynas.request.settings import as_arguments

        rule = {"top": top, "threshold": threshold, "weighted": weighted, "marginals": marginals}
        source: dict[str, Any] = {
            "table": table,
            "run": origin,
            "column": column,
            "address": address,
        }
        given = as_arguments(
            {"data": data, "space": space, "seed": seed}, pairs("--set", assignments)
        )
        likeliest = make_prior(out, rule=rule, probes=probes, epochs=epochs, **source | given)
    show_likeliest(likeliest)
    print(f"Search with it by: --prior {shlex.quote(str(out))}")


def latency(
    *,
    out: Annotated[Path | None, Option(help="A new .json file for the table.")] = None,
    shape: Annotated[
        str, Option(help="Of the search's images, as channels x height x width.")
    ] = "3x224x224",
    classes: Annotated[int, Option(help="In the search's data.", min=2)] = 1000,
    space: Annotated[str | None, Option(help=f"{SPACES} Default: nasbench-macro.")] = None,
    check: Annotated[
        str | None, Option(help="A finished run: time its front here, and write no table.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="A scale or latency setting, such as latency.threads=4. Repeatable."),
    ] = None,
) -> None:
    """Time a space's options on this machine, for a search on another."""
    from raynas.request.settings import FIXED_SPACE
    from raynas.timing import time_run, write_table

    changes = pairs("--set", assignments)
    if check and not out:
        for index, (predicted, measured) in enumerate(time_run(check, space, changes)):
            expected = f", and {predicted:.3g} ms by the run's table" if predicted else ""
            print(f"Network {index}: {measured:.3g} ms here{expected}")
    elif out and not check:
        space = space or changes.get("space", FIXED_SPACE)
        write_table(out, shape, classes, changes | {"space": space})
        print(f"Search with it by: --set latency.table={shlex.quote(str(out))}")
    else:
        raise RaynasError("give either --out TABLE.json or --check RUN")
