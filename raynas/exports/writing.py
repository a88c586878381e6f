"""`raynas export`. Nothing is written unless the file gives its source's outputs."""

from pathlib import Path
from typing import Any

import torch

from raynas.api import Location, load
from raynas.data.sources import preprocessing
from raynas.engine.checks import outputs_of
from raynas.errors import RaynasError, suggest
from raynas.exports.formats import FORMATS
from raynas.inputs.spaces import SpaceLike, is_named
from raynas.inputs.stored import rebuild_supernet
from raynas.networks.blocks import without_classifier
from raynas.results.result import Network, Result
from raynas.store.folder import Folder
from raynas.supernet.inputs import call
from raynas.trees import tensors_in

_TOLERANCE = 1e-3  # of the largest output


def export(
    run: Location | Result,
    network: int | None = None,
    *,
    format: str | None = None,
    out: Location | None = None,
    space: SpaceLike | None = None,
) -> str:
    """Write a network to `out`, or into the run's `exports`, and return where.

    Args:
        network: Its number on the front. Default: the run's `best`.
        format: "pt2" for `torch.export`, "safetensors" or "onnx". Default: by `out`, or "pt2".
        space: Needed only if the run's space has no import path.
    """
    file = Path(out) if out else None
    suffix = file.suffix.lower().removeprefix(".") if file else ""
    format = (format or (suffix if suffix in FORMATS else "pt2")).lower()
    if format not in FORMATS:
        raise RaynasError(f"there is no format {format!r}; {suggest(format, FORMATS)}")
    if suffix in FORMATS and suffix != format:
        raise RaynasError(f"{file} is not a name for {format}; change one of them")
    if file and file.exists():
        raise RaynasError(f"{file} exists; name a new file")
    result = load(run, space)
    chosen = result.best if network is None else result.network(network)
    stem = result.name_of(chosen).replace("retraining", "retrained").replace(" ", "-")
    content = _checked(chosen.source, chosen, format)
    folder = Folder(file.parent) if file else result.run.folder
    name = file.name if file else f"exports/{stem}.{format}"
    (folder.create if file else folder.write)(name, content)
    return folder.location_of(name)


def _checked(result: Result, network: Network, format: str) -> bytes:
    def blank() -> torch.nn.Module:
        fresh = rebuild_supernet(result.run, result.settings, result.passed)
        empty = fresh.extract(fresh.space.path(network.architecture)).eval()
        is_matched = result.run.manifest.outputs == "embeddings"
        return without_classifier(empty, len(result.classes)) if is_matched else empty

    module, example = network.module(), result.supernet.example
    about = _about(result, network) | {"check": outputs_of(module, example).tolist()}
    content, reloaded = FORMATS[format](module, about, blank)
    with torch.no_grad():
        for count in (3, 1):
            expected = call(module, example.noise(count))
            actual = reloaded(example.noise(count))
            for ours, theirs in zip(tensors_in(expected), tensors_in(actual), strict=True):
                tolerance = _TOLERANCE * (1 + ours.double().abs().max())
                if not (theirs.double() - ours.double()).abs().max() <= tolerance:
                    raise RaynasError(
                        f"as {format}, the network gives other outputs than its source"
                    )
    return content


def _about(result: Result, network: Network) -> dict[str, Any]:
    settings, manifest = result.settings, result.run.manifest
    about = {
        "architecture": network.architecture,
        "genotype": network.genotype,
        "space": settings.space if is_named(settings.space) else None,
        "scale": settings.scale,
        "outputs": manifest.outputs,
        "classes": result.classes,
        "shape": result.shape,
        "example": manifest.example,
        "preprocessing": result.shape and preprocessing(settings.data, result.shape[0]),
        "weights": network.weights,
        "licence": manifest.licence,
        "metric": result.metric.name,
        "validation_score": network.score,
    }
    return about | ({"validation_accuracy": network.score} if result.metric.is_accuracy else {})
