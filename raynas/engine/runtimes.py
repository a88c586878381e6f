"""Running a network as it will be deployed, in PyTorch or in onnxruntime, and timing that."""

import io
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import nn

from raynas.errors import RaynasError, first_line
from raynas.schema import Section
from raynas.supernet.inputs import Example, arguments_for, call
from raynas.supernet.probe import torch_threads
from raynas.trees import tensors_in, to_device

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.5, 7, 100  # of one set of timings
_QUANTILE = 0.25  # other programs only ever add time
# A network that runs after others is up to half as slow again, until its weights are back in the
# CPU's caches. That takes a few passes, and hardly shows in one of so many nanoseconds.
_WARM_PASSES, _LONG_PASS = 3, 20e6
_AIM = 0.95  # of a limit, so that another timing is within it too

Pass = Callable[[], object]  # runs a network once


class LatencySettings(Section):
    table: str | None = None
    """A file from `raynas latency`, run on the target machine. Default: measure on this one."""
    runtime: Literal["torch", "onnxruntime"] = "torch"
    """What runs the network once it is deployed: eager `torch`, or `onnxruntime` on a CPU."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where latency is measured: `cpu` or `cuda`."""
    threads: PositiveInt = 1
    """The CPU threads that it is measured with."""
    batch: PositiveInt = 1
    """The images in the timed pass."""

    @model_validator(mode="after")
    def _onnxruntime_on_a_cpu(self) -> Self:
        if self.runtime == "onnxruntime" and self.device != "cpu":
            raise ValueError("onnxruntime is timed only on a CPU; leave out latency.device")
        return self

    def aim(self, limit: float) -> float:
        """Return the latency up to which a network is chosen."""
        return _AIM * limit

    def inputs(self, example: Example) -> Any:
        if self.device == "cuda" and not torch.cuda.is_available():
            raise RaynasError(
                "latency.device=cuda, but this machine has no GPU; run `raynas latency` on one "
                "that has, and give its file as latency.table"
            )
        return to_device(example.noise(self.batch), torch.device(self.device))


def onnx_runtime() -> Any:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError:
        raise RaynasError(
            "ONNX needs two more packages: pip install onnxscript onnxruntime"
        ) from None
    return onnxruntime


def one_pass(network: nn.Module, example: Example, settings: LatencySettings) -> Pass:
    inputs = settings.inputs(example)
    network.eval().to(settings.device)
    if settings.runtime == "torch":
        return lambda: call(network, inputs)
    onnx_runtime()
    file, (args, kwargs) = io.BytesIO(), arguments_for(network, inputs)
    try:
        # The tracing exporter is twenty times as quick as that of `raynas export`, and onnxruntime
        # optimises both files to the same speed.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, args, file, kwargs=kwargs, dynamo=False)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise RaynasError(f"ONNX cannot express this network: {first_line(error)}") from error
    return onnx_pass(file.getvalue(), (args, kwargs), settings)


def onnx_pass(content: bytes, arguments: Any, settings: LatencySettings) -> Pass:
    """Return a pass of an ONNX file over the tensors in the `arguments`."""
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # others run in turn
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    arrays = (x.numpy() for x in tensors_in(arguments))
    feed = {entry.name: x for entry, x in zip(session.get_inputs(), arrays, strict=False)}
    return lambda: session.run(None, feed)


def time_passes(
    passes: Sequence[Pass], settings: LatencySettings, quickly: bool = False
) -> np.ndarray:
    """Return each one's milliseconds. They run in turn, so that a change of load meets all."""

    def once(run: Pass) -> int:
        for _ in range(1 + _WARM_PASSES):
            began = clock(settings.device)
            run()
            if (spent := clock(settings.device) - began) > _LONG_PASS:
                break
        return spent

    with torch_threads(settings.threads), torch.no_grad():
        timed = [[once(run) for run in passes] for _ in rounds(quickly)]
    return np.array([typical(times) for times in zip(*timed, strict=True)])


def rounds(quickly: bool = False) -> Iterator[int]:
    end = time.monotonic() + _SECONDS * (0.05 if quickly else 1)
    return (i for i in range(_MOST_ROUNDS) if i < _FEWEST_ROUNDS or time.monotonic() < end)


def clock(device: str) -> int:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter_ns()


def typical(nanoseconds: Sequence[int]) -> float:
    return float(np.quantile(nanoseconds, _QUANTILE)) / 1e6
