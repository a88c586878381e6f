"""Handing a network's output to a loss or a metric in the form that it can use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from raynas.errors import RaynasError
from raynas.trees import main_output, map_tensors, tensors_in

View = Callable[[Any, Any], Any]  # from an output and its target, to what the function is given


class _Broadcast(Exception):
    pass


def choose_view(function: Callable[[Any, Any], Any], name: str, output: Any, target: Any) -> View:
    """Return the first form of the output that the function accepts.

    The forms are the output itself, its main tensor, and that in the target's shape. The last is
    for an output of [batch, 1] and a target of [batch], which torch would broadcast to a square.
    """
    main, errors = main_output(output), []
    views: list[View] = [_as_it_is] if main is output else [_as_it_is, _main]
    clashing: set[tuple[int, ...]] = set()
    if _differ_by_an_axis_of_one(main, target):
        views.append(_in_the_target_s_shape)
        clashing = {tuple(main.shape), tuple(target.shape)}
    for view in views:
        try:
            with _RefusingToBroadcast(clashing):
                function(view(output, target), target)
            return view
        except Exception as error:
            errors.append(error)
    cause = next((e for e in reversed(errors) if not isinstance(e, _Broadcast)), errors[0])
    raise RaynasError(
        f"the task's {name} fails on an output of {_described(output)} and a target of "
        f"{_described(target)}: {cause!r}"
    ) from cause


def _as_it_is(output: Any, target: Any) -> Any:
    # Feature maps are channels-last, which a loss that calls `view` would refuse.
    return map_tensors(Tensor.contiguous, output)


def _main(output: Any, target: Any) -> Tensor:
    return main_output(output).contiguous()


def _in_the_target_s_shape(output: Any, target: Tensor) -> Tensor:
    return _main(output, target).view(target.shape)


def _differ_by_an_axis_of_one(output: Tensor, target: Any) -> bool:
    if not isinstance(target, Tensor) or output.ndim == target.ndim:
        return False
    sizes = ([size for size in x.shape if size > 1] for x in (output, target))
    return next(sizes) == next(sizes)


class _RefusingToBroadcast(TorchFunctionMode):
    """Raises if an operation meets tensors of both of two shapes."""

    def __init__(self, shapes: set[tuple[int, ...]]) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        met = {tuple(x.shape) for x in args if isinstance(x, Tensor)}
        reshapes = getattr(func, "__name__", "").endswith("_as")  # such as view_as
        if self._shapes and self._shapes <= met and not reshapes:
            raise _Broadcast("it broadcasts the output against the target")
        return func(*args, **(kwargs or {}))


def _described(tree: Any) -> str:
    parts = [f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in tensors_in(tree)]
    return ", ".join(parts) or type(tree).__name__
