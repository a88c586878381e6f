"""`raynas latency`, which runs on the machine that the networks are meant for and needs no data."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raynas.api import load
from raynas.engine.latency import LatencyTable
from raynas.engine.runtimes import one_pass, onnx_pass, time_passes
from raynas.errors import RaynasError
from raynas.inputs.spaces import build_supernet, space_name
from raynas.request.settings import parse_settings
from raynas.results.result import Result
from raynas.store.folder import Folder
from raynas.supernet.inputs import arguments_for


def write_table(out: Path, shape: str, classes: int, changes: Mapping[str, Any]) -> None:
    if out.exists():
        raise RaynasError(f"{out} exists; name a new file")
    if not (match := re.fullmatch(r"([13])\s*[x,]\s*(\d+)\s*[x,]\s*(\d+)", shape.lower().strip())):
        raise RaynasError("--shape takes 1 or 3 channels, a height and a width, as in 3x64x64")
    settings = parse_settings({"data": {"source": "digits", "size": match.groups()[1:]}}, changes)
    assert settings.space and settings.data.size
    space = space_name(settings.space) or settings.space
    supernet = build_supernet(
        space, settings.scale, (int(match[1]), *settings.data.size), classes, 0
    )
    table = LatencyTable.measure(supernet, settings.latency)
    Folder(out.parent).create(out.name, table.as_bytes())


def time_file(result: Result, file: str) -> float:
    """Return the milliseconds of an ONNX export of the run, in onnxruntime on this machine."""
    settings, (folder, _, name) = result.settings.latency, file.rpartition("/")
    inputs = settings.inputs(result.supernet.example)
    arguments = arguments_for(result.best.module(), inputs)
    [measured] = time_passes([onnx_pass(Folder(folder).read(name), arguments, settings)], settings)
    return float(measured)


def time_run(
    run: str, space: str | None, changes: Mapping[str, Any]
) -> list[tuple[float | None, float]]:
    """Return the latency of each network of the front, by the run's table and as measured here."""
    result = load(run, space)
    settings, example = result.settings.changed(changes).latency, result.supernet.example
    passes = [one_pass(network.module(), example, settings) for network in result.front]
    measured = time_passes(passes, settings)
    return list(zip((network.latency for network in result.front), measured, strict=True))
