"""`raynas export`. Nothing is written unless the file gives its source's logits."""

from pathlib import Path
from typing import Any

import torch

from raynas.api import Location, load
from raynas.data.sources import preprocessing
from raynas.engine.checks import outputs_of
from raynas.errors import RaynasError, suggest
from raynas.exports.formats import FORMATS
from raynas.networks import SPACES
from raynas.networks.blocks import without_classifier
from raynas.pipeline.result import Network, Result
from raynas.pipeline.spaces import SpaceLike, build_supernet
from raynas.store.folder import Folder

_TOLERANCE = 1e-3  # of the largest logit


def export(
    run: Location | Result,
    network: int | None = None,
    *,
    format: str | None = None,
    out: Location | None = None,
    space: SpaceLike | None = None,
) -> str:
    """Write a network to `out`, or into the run's `exports`. Returns where.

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
        space = result.passed.space_of(settings)
        fresh = build_supernet(space, settings.scale, result.shape, len(result.classes), 0)
        empty = fresh.extract(fresh.space.path(network.architecture)).eval()
        return without_classifier(empty, len(result.classes)) if settings.scoring.matches else empty

    settings, module = result.settings, network.module()
    about = _about(result, network) | {"check": outputs_of(module, result.shape).tolist()}
    content, reloaded = FORMATS[format](module, about, blank)
    images = torch.rand(3, *result.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for batch in (images, images[:1]):
            expected = module(batch)
            if not (reloaded(batch) - expected).abs().max() <= _TOLERANCE * (
                1 + expected.abs().max()
            ):
                raise RaynasError(f"as {format}, the network gives other logits than its source")
    return content


def _about(result: Result, network: Network) -> dict[str, Any]:
    settings = result.settings
    return {
        "architecture": network.architecture,
        "genotype": network.genotype,
        "space": settings.space if settings.space in SPACES else None,
        "scale": settings.scale,
        "outputs": "embeddings" if settings.scoring.matches else "logits",
        "classes": result.classes,
        "shape": result.shape,
        "preprocessing": preprocessing(settings.data, result.shape[0]),
        "weights": network.weights,
        "metric": settings.scoring.metric,
        "validation_accuracy": network.accuracy,
    }
