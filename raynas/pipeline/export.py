"""A network of the front as a `torch.export` program, which loads without raynas."""

import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from raynas.errors import RaynasError
from raynas.pipeline.result import Result
from raynas.store.folder import Folder


def export_network(result: Result, index: int = 0, out: Path | None = None) -> str:
    """Write network `index` of the front to `out`, or into the run folder. Returns where."""
    if not 0 <= index < len(result.front):
        raise RaynasError(
            f"there is no network {index}: the front has 0 to {len(result.front) - 1}"
        )
    if out and out.exists():
        raise RaynasError(f"{out} exists; name a new file")
    network = result.front[index]
    module = network.module()
    images = torch.rand(3, *result.shape, generator=torch.Generator().manual_seed(0))
    program = _trace(module, images[:2])
    program.example_inputs = None  # they would be stored as a pickle
    with torch.no_grad():
        if not torch.allclose(program.module()(images), module(images), rtol=1e-3, atol=1e-3):
            raise RaynasError("the exported network gives other logits than its source")

    about = {"architecture": network.architecture, "classes": result.classes, "shape": result.shape}
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={"raynas.json": json.dumps(about)})
    folder = Folder(out.parent) if out else result.run.folder
    name = out.name if out else f"exports/network-{index}.pt2"
    (folder.create if out else folder.write)(name, archive.getvalue())
    return f"{folder.location.rstrip('/')}/{name}"


def _trace(module: torch.nn.Module, images: torch.Tensor) -> torch.export.ExportedProgram:
    """The quicker tracer takes `len(x)` for a constant, and the strict one does not."""
    export = partial(
        torch.export.export, module, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    with suppress(Exception):
        return export(strict=False)
    try:
        return export(strict=True)
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise RaynasError(f"torch.export cannot trace this network: {reason}") from error
