"""Each format gives a file's bytes, and a function that runs what those bytes hold."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raynas.errors import RaynasError

ABOUT = "raynas.json"  # the key of the architecture, class names and preprocessing in every format

Written = tuple[bytes, Callable[[Tensor], Tensor]]


def as_program(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    program, archive = _trace(module, about), io.BytesIO()
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, archive, extra_files={ABOUT: json.dumps(about)})
    return archive.getvalue(), torch.export.load(io.BytesIO(archive.getvalue())).module()


def as_tensors(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    # Copies, since safetensors refuses weights that are shared or channels-last.
    state = {
        n: x.clone(memory_format=torch.contiguous_format) for n, x in module.state_dict().items()
    }
    content = safetensors.torch.save(state, {ABOUT: json.dumps(about)})
    (reloaded := blank()).load_state_dict(safetensors.torch.load(content))
    return content, reloaded


def as_onnx(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError:
        raise RaynasError(
            "ONNX needs two more packages: pip install onnxscript onnxruntime"
        ) from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                _trace(module, about),
                input_names=["images"],
                output_names=[about["outputs"]],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise RaynasError(f"ONNX cannot express this network: {reason}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props[ABOUT] = json.dumps(about)
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.tensor(session.run(None, {"images": images.numpy()})[0])


FORMATS = {"pt2": as_program, "safetensors": as_tensors, "onnx": as_onnx}


def _trace(module: nn.Module, about: dict[str, Any]) -> torch.export.ExportedProgram:
    """The quicker tracer takes `len(x)` for a constant, and the strict one does not."""
    images, batch = torch.zeros(2, *about["shape"]), {0: torch.export.Dim.DYNAMIC}
    export = partial(torch.export.export, module, (images,), dynamic_shapes=(batch,))
    with _without_torch_s_output():
        with suppress(Exception):
            return export(strict=False)
        try:
            return export(strict=True)
        except Exception as error:
            reason = str(error).splitlines()[0]
            raise RaynasError(
                f"torch.export cannot trace this network: {reason}; --format safetensors needs no "
                "tracing"
            ) from error


@contextmanager
def _without_torch_s_output() -> Iterator[None]:
    """A failed trace would print and log the whole graph up to the failure."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
