"""The formats. Each returns a file's bytes, and a function that runs what those bytes hold."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

from raynas.engine.runtimes import onnx_runtime
from raynas.errors import RaynasError
from raynas.supernet.inputs import Example, arguments_for, call
from raynas.trees import tensors_in

ABOUT = "raynas.json"  # the key of the architecture, class names and preprocessing in every format

Written = tuple[bytes, Callable[[Any], Any]]  # the file, and from inputs to its outputs


def as_program(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    program, archive = _trace(module, about), io.BytesIO()
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, archive, extra_files={ABOUT: json.dumps(about)})
    reloaded = torch.export.load(io.BytesIO(archive.getvalue())).module()

    def run(inputs: Any) -> Any:
        args, kwargs = arguments_for(module, inputs)
        return reloaded(*args, **kwargs)

    return archive.getvalue(), run


def as_tensors(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    # Copies, since safetensors refuses weights that are shared or channels-last.
    state = {
        n: x.clone(memory_format=torch.contiguous_format) for n, x in module.state_dict().items()
    }
    content = safetensors.torch.save(state, {ABOUT: json.dumps(about)})
    (reloaded := blank()).load_state_dict(safetensors.torch.load(content))
    return content, partial(call, reloaded)


def as_onnx(module: nn.Module, about: dict[str, Any], blank: Callable[[], nn.Module]) -> Written:
    onnxruntime = onnx_runtime()
    traced = _trace(module, about)
    try:
        with _without_torch_s_output():
            program = torch.onnx.export(
                traced,
                input_names=["images"] if about["shape"] else None,
                output_names=_output_names(module, about),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise RaynasError(f"ONNX cannot express this network: {reason}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    first = program.model.graph.inputs[0].shape
    assert first
    program.rename_axes({str(first[0]): "batch"})
    program.model.metadata_props[ABOUT] = json.dumps(about)
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: Any) -> Any:
        arrays = (x.numpy() for x in tensors_in(arguments_for(module, inputs)))
        feed = {entry.name: x for entry, x in zip(session.get_inputs(), arrays, strict=True)}
        return list(map(torch.tensor, session.run(None, feed)))

    return content, run


FORMATS = {"pt2": as_program, "safetensors": as_tensors, "onnx": as_onnx}


def example_of(about: dict[str, Any]) -> Example:
    return Example.of_images(about["shape"]) if about["shape"] else Example(about["example"])


def _output_names(module: nn.Module, about: dict[str, Any]) -> list[str]:
    output = call(module, example_of(about).blank(2))
    count = len(tensors_in(output))
    if isinstance(output, Mapping) and len(output) == count:
        return list(output)
    return [about["outputs"]] if count == 1 else [f"output_{index}" for index in range(count)]


def _trace(module: nn.Module, about: dict[str, Any]) -> torch.export.ExportedProgram:
    """Return the traced network, for any batch size and any size of the axes that varied.

    The quicker tracer takes `len(x)` for a constant, and the strict one does not.
    """
    example, dynamic = example_of(about), torch.export.ShapesCollection()
    inputs = example.blank(2)
    for tensor, varying in zip(tensors_in(inputs), example.varying_axes(), strict=True):
        dynamic[tensor] = {0: Dim.DYNAMIC} | dict.fromkeys(varying, Dim.AUTO)
    export = partial(
        torch.export.export, module, *arguments_for(module, inputs), dynamic_shapes=dynamic
    )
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
        with (
            redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(before)
