"""What each of torch's operators does to the labels of channels.

An operator without a rule is taken to leave channels in place. That is safe because `checking.py`
tries every width before it is offered.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from raynas.pruning.channels import Channels, Label, Labels
from raynas.trees import tensors_in

Arguments = dict[str, Any]  # by the names in the operator's schema
Rule = Callable[[Channels, Arguments, Tensor], Labels]


def follow(
    channels: Channels, name: str, given: Arguments, output: Any, open_axes: Sequence[bool]
) -> None:
    """Label an operator's outputs.

    `open_axes` says which sizes of a reshape the code left open or took from an attribute.
    """
    outputs, inputs = tensors_in(output), tensors_in(given)
    if not outputs or not inputs or name.startswith("new_"):
        return
    if name in ("view", "_unsafe_view", "_reshape_alias"):
        channels[output] = _reshape(channels, inputs[0], output, open_axes)
    elif "split" in name:
        _split(channels, given, outputs)
    elif rule := next((rule for kind, rule in _RULES.items() if re.fullmatch(kind, name)), None):
        channels[outputs[0]] = rule(channels, given, outputs[0])
    else:
        for tensor in outputs:
            channels[tensor] = _any_other(channels, name, inputs, tensor)


def mixes_channels(name: str) -> bool:
    return bool(re.fullmatch(f"convolution|{_PRODUCTS}|{_ATTENTION}", name))


def _any_other(channels: Channels, name: str, inputs: list[Tensor], output: Tensor) -> Labels:
    x, labels = inputs[0], channels[inputs[0]]
    shares_memory = output.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    if len(inputs) == 1 and shares_memory and output is not x:  # a permutation, a slice or the like
        places = {step: axis for axis, step in enumerate(zip(x.shape, x.stride(), strict=True))}
        sources = [places.get(step) for step in zip(output.shape, output.stride(), strict=True)]
    elif all(_broadcasts(tensor, output) for tensor in inputs):
        return _elementwise(channels, inputs, output)
    elif len(inputs) == 1 and x.ndim == output.ndim:  # such as pooling, padding and resizing
        sources = [axis if n == x.shape[axis] else None for axis, n in enumerate(output.shape)]
    else:
        channels.pin_all(inputs, f"passes them to {name}, which raynas cannot follow")
        return [None] * output.ndim
    lost = [label for axis, label in enumerate(labels) if axis not in sources]
    channels.pin(lost, f"takes or adds a fixed number of them, by {name}")
    return [None if axis is None else labels[axis] for axis in sources]


def _broadcasts(x: Tensor, output: Tensor) -> bool:
    sizes = zip(reversed(x.shape), reversed(output.shape), strict=False)
    return x.ndim <= output.ndim and all(own in (1, size) for own, size in sizes)


def _elementwise(channels: Channels, inputs: list[Tensor], output: Tensor, skip: int = 0) -> Labels:
    """Couple the axes that meet, but for the last `skip`."""

    def meeting(axis: int) -> Iterator[Label]:
        for x in inputs:
            if x.ndim >= -axis and x.shape[axis] > 1:
                label = channels[x][axis]
                if label is not None or x.stride(axis):  # an expanded axis fits any size
                    yield label

    return [channels.couple(*meeting(axis)) for axis in range(-output.ndim, -skip)]


def _reshape(channels: Channels, x: Tensor, output: Tensor, open_axes: Sequence[bool]) -> Labels:
    labels, result = channels[x], list[Label]([None] * output.ndim)
    for before, after in _segments(x.shape, output.shape):
        if not (labelled := [axis for axis in before if labels[axis] is not None]):
            continue
        channels.pin([labels[axis] for axis in labelled[1:]], "merges them with other channels")
        ids = np.reshape(labels[labelled[0]], [-1 if a == labelled[0] else 1 for a in before])  # type: ignore[arg-type]
        ids = np.broadcast_to(ids, [x.shape[axis] for axis in before])
        ids = ids.reshape([output.shape[axis] for axis in after])
        varying = [i for i in range(ids.ndim) if (ids.take(0, i) != ids.take(-1, i)).any()] or [0]
        # Where channels are split, as into heads, whole heads are cut.
        opened = [i for i in varying if len(open_axes) == output.ndim and open_axes[after[i]]]
        carrier = (opened or varying[-2:])[0]
        ids = ids[tuple(slice(None if i in varying else 1) for i in range(ids.ndim))]
        result[after[carrier]] = channels.units(np.moveaxis(ids, carrier, 0), ids.shape[carrier])
    return result


def _segments(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the runs of axes that hold the same values in two shapes, without axes of size 1."""
    shapes = first, second
    ends = [np.cumprod(shape) for shape in shapes]
    start = 1
    for end in sorted(set(ends[0]) & set(ends[1]) - {0, 1}):
        before, after = (
            [axis for axis, size in enumerate(shape) if size > 1 and start < reach[axis] <= end]
            for shape, reach in zip(shapes, ends, strict=True)
        )
        yield before, after
        start = end


def _split(channels: Channels, given: Arguments, outputs: list[Tensor]) -> None:
    labels, axis = channels[given["self"]], given.get("dim", 0)
    if (label := labels[axis]) is not None and len({x.shape[axis] for x in outputs}) == 1:
        labels[axis] = channels.couple(*np.split(label, len(outputs)))
    else:
        channels.pin([label], "splits them into unequal parts")
        labels[axis] = None
    for output in outputs:
        channels[output] = labels


def _convolution(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    x, weight, groups = channels[given["input"]], channels[given["weight"]], given["groups"]
    channels.pin([*x[2:], *weight[2:]], "convolves along them")
    out, incoming = (weight[1], weight[0]) if given["transposed"] else weight[:2]
    if groups == 1:
        channels.couple(x[1], incoming)
    elif given["transposed"]:
        channels.pin([x[1], incoming, out], "is a transposed convolution with groups")
        return [x[0], *[None] * (output.ndim - 1)]
    else:
        channels.pin([incoming], "has groups of a fixed width")
        channels.couple(channels.units(x[1], groups), channels.units(out, groups))
    if given.get("bias") is not None:
        channels.couple(out, *channels[given["bias"]])
    if out is not None:
        channels.produced.append((out, channels.place))
    return [x[0], out, *[None] * (output.ndim - 2)]


def _product(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    *added, first, second = tensors_in(given)
    left, right = channels[first], channels[second]
    channels.couple(left[-1], right[-2])
    channels[output] = [*_elementwise(channels, [first, second], output, 2), left[-2], right[-1]]
    if right[-1] is not None:
        channels.produced.append((right[-1], channels.place))
    return _elementwise(channels, [output, *added], output)


def _attention(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    query, key, value, *mask = tensors_in(given)
    channels.couple(channels[query][-1], channels[key][-1])
    tokens = [channels[x][-2] for x in (query, key, value)]
    channels.pin([*tokens, *(label for x in mask for label in channels[x][-2:])], "attends to them")
    if key.shape[:-2] != query.shape[:-2]:
        channels.pin_all([query, key, value], "shares keys between heads")
        return [None] * output.ndim
    heads = _elementwise(channels, [query, key, value, *mask], output, 2)
    return [*heads, None, channels[value][-1]]


def _channel_norm(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    x, *vectors = tensors_in(given)
    labels = channels[x]
    channels.couple(labels[1], *(channels[v][0] for v in vectors))
    if "group" in given:
        channels.units(labels[1], given["group"])
    return labels


def _layer_norm(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    return _elementwise(channels, tensors_in(given), output)


def _concatenation(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    parts, axis = [x for x in given["tensors"] if x.numel()], given.get("dim", 0) % output.ndim
    columns = list(zip(*(channels[x] for x in parts), strict=True))
    if parts[0].ndim < output.ndim:  # stacked
        labels = [channels.couple(*column) for column in columns]
        return [*labels[:axis], None, *labels[axis:]]
    labels = [None if i == axis else channels.couple(*column) for i, column in enumerate(columns)]
    if any(label is not None for label in columns[axis]):
        pieces = []
        for x, label in zip(parts, columns[axis], strict=True):
            if label is None:
                channels.pin([label := channels.fresh(x.shape[axis])], "has them as an input")
            pieces.append(label)
        labels[axis] = np.concatenate(pieces)
    return labels


def _reduction(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    x, *others = tensors_in(given)
    if others:  # such as the larger of two tensors
        return _elementwise(channels, [x, *others], output)
    axes = np.reshape(given.get("dim") or ([0] if given.get("dim") == 0 else range(x.ndim)), -1)
    gone = {axis % max(x.ndim, 1) for axis in axes}
    if output.ndim == x.ndim:
        return [None if axis in gone else label for axis, label in enumerate(channels[x])]
    return [label for axis, label in enumerate(channels[x]) if axis not in gone]


def _lookup(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    """Rows are picked by an index, and the axes behind them pass through."""
    source, indices = tensors_in(given)[0], given["indices"]
    labels, used = channels[source], len(indices) if isinstance(indices, list | tuple) else 1
    channels.pin(labels[:used], "indexes them")
    channels.pin_all(indices, "uses them as an index")
    channels.produced += [(label, channels.place) for label in labels[used:] if label is not None]
    return [*[None] * (output.ndim - len(labels[used:])), *labels[used:]]


def _repeat(channels: Channels, given: Arguments, output: Tensor) -> Labels:
    labels = [*[None] * (output.ndim - given["self"].ndim), *channels[given["self"]]]
    return [
        None if label is None else np.tile(label, times)
        for label, times in zip(labels, given["repeats"], strict=True)
    ]


_PRODUCTS = "mm|addmm|bmm|baddbmm"
_ATTENTION = "_scaled_dot_product_.*"
_RULES: dict[str, Rule] = {
    "convolution": _convolution,
    _PRODUCTS: _product,
    _ATTENTION: _attention,
    ".*(batch|group)_norm.*": _channel_norm,
    ".*(layer|rms)_norm": _layer_norm,
    "cat|stack": _concatenation,
    "mean|sum|a?max|a?min|var|std|var_mean|std_mean|linalg_vector_norm|logsumexp": _reduction,
    "embedding|index": _lookup,
    "repeat": _repeat,
}
