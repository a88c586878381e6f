"""Naming the option that is to blame when a network raises, hangs or gives NaN."""

import copy
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.private.torch import COMPILER_MODULE
from raynas.supernet.choice import Choice
from raynas.trees import tensors_in

HANG_SECONDS = 120
_LOOKS = 8  # at the stack, within that time


class Hang(Exception):
    """Raised inside a layer that has been running for too long."""


def name_option(network: nn.Module, choice: Choice) -> str:
    """Return the words for a choice's active option, such as `option 'k3' of choice 'body.2'`."""
    inner = getattr(network, "network", network)
    place = next((name for name, module in inner.named_modules() if module is choice), "")
    return f"option {choice.names[choice.active]!r} of choice {choice.key or place!r}"


@contextmanager
def blaming(network: nn.Module, otherwise: Callable[[], str]) -> Iterator[None]:
    """Turn an error of the network's code into one that names the option which was running.

    `otherwise` gives the name if none was, as in a backward pass.
    """
    try:
        yield
    except (RaynasError, ConnectionError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        choices = [frame.f_locals["self"] for frame in frames if _runs_a_choice(frame)]
        culprit = name_option(network, choices[-1]) if choices else otherwise()
        reason = error if isinstance(error, Hang) else f"raised {error!r}"
        raise RaynasError(f"{culprit} {reason}") from error


def source_of_nan(network: nn.Module, backward: Callable[[nn.Module], object]) -> str | None:
    """Return the name of the first option that turns finite values into NaN or infinity.

    `backward` runs a forward and a backward pass of the copy of the network that it is given.
    """
    twin, found = copy.deepcopy(network), list[Choice]()
    sound_gradient: dict[Choice, bool] = {}

    def check_forward(choice: Choice, inputs: Any, output: Any) -> None:
        if sound_input[choice] and not _is_finite(output):
            found.append(choice)
        for tensor in _learning(output):
            tensor.register_hook(lambda x: sound_gradient.update({choice: _is_finite(x)}))

    def check_backward(choice: Choice, gradient: Tensor) -> None:
        if sound_gradient.get(choice) and not _is_finite(gradient):
            found.append(choice)

    def check_input(choice: Choice, inputs: Any) -> None:
        sound_input[choice] = _is_finite(inputs)
        for tensor in _learning([inputs, list(choice.chosen.parameters())]):
            tensor.register_hook(partial(check_backward, choice))

    sound_input: dict[Choice, bool] = {}
    for module in twin.modules():
        if isinstance(module, Choice):
            module.register_forward_pre_hook(check_input)
            module.register_forward_hook(check_forward)
    backward(twin)
    return name_option(twin, found[0]) if found else None


@contextmanager
def watching_for_hangs(seconds: float = HANG_SECONDS) -> Iterator[None]:
    """Within the block, an option or a layer that runs for so long raises `Hang`.

    Only the main thread can be interrupted, so on any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise Hang(f"did not return within {seconds:g} s (cluster.hang_seconds)")

    before, done = signal.signal(signal.SIGUSR2, interrupt), threading.Event()
    watcher = threading.Thread(target=_watch, args=(threading.get_ident(), seconds, done))
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, before or signal.SIG_DFL)


def _watch(thread: int, seconds: float, done: threading.Event) -> None:
    """Looks are counted in place of seconds, so a process that was suspended has not hung."""
    call, looks = None, 0
    while not done.wait(seconds / _LOOKS):
        before, call = call, _running_call(sys._current_frames()[thread])
        looks = looks + 1 if call is not None and call is before else 0
        if looks == _LOOKS:
            signal.pthread_kill(thread, signal.SIGUSR2)


def _running_call(top: FrameType) -> FrameType | None:
    """Return the frame of the innermost option that is running, or else of the innermost layer."""
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    if any(frame.f_globals.get("__name__") == COMPILER_MODULE for frame in frames):
        return None  # the compiler may take minutes
    # A whole backward pass may take long, so only a user's own `backward` counts as a layer.
    engine = torch.autograd.backward.__code__, Tensor.backward.__code__
    layers = [f for f in frames if f.f_code.co_name in ("forward", "backward")]
    calls = [*filter(_runs_a_choice, frames), *(f for f in layers if f.f_code not in engine)]
    return calls[0] if calls else None


def _runs_a_choice(frame: FrameType) -> bool:
    return frame.f_code is Choice.forward.__code__


def _learning(tree: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if x.requires_grad]


def _is_finite(tree: Any) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors_in(tree))
