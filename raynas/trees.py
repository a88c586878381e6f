"""Batches as pytrees: tensors, perhaps in tuples, lists and dicts, with examples on axis 0."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raynas.private.torch import tree_leaves, tree_map, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors of a tree, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return the tree with the function's result in place of each tensor."""
    return function(tree) if isinstance(tree, Tensor) else tree_map_only(Tensor, function, tree)


def to_device(tree: Any, device: torch.device) -> Any:
    return map_tensors(lambda x: x.to(device, non_blocking=device.type == "cuda"), tree)


def in_fp32(tree: Any) -> Any:
    """Return the tree with its half-precision tensors as float32."""
    return map_tensors(lambda x: x.float() if x.dtype in (torch.bfloat16, torch.half) else x, tree)


def main_output(output: Any) -> Tensor:
    """Return the `logits` of a Hugging Face output or a dict, or else the first tensor."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return tensors_in(output)[0]


def count_of(tree: Any) -> int:
    """Return the number of examples in a batch."""
    return next(len(x) for x in tensors_in(tree) if x.ndim)


def rows_of(tree: Any, rows: slice, count: int) -> Any:
    """Return some rows of a batch of `count` examples.

    A list with an entry for each example, such as a list of strings or of boxes, is cut too.
    """

    def is_cut(node: Any) -> bool:
        if isinstance(node, Tensor):
            return node.shape[:1] == (count,)
        if not isinstance(node, list) or len(node) != count:
            return False
        return not (tensors := tensors_in(node)) or not all(map(is_cut, tensors))

    if isinstance(tree, Tensor):
        return tree[rows] if is_cut(tree) else tree
    return tree_map(lambda node: node[rows] if is_cut(node) else node, tree, is_leaf=is_cut)


def shapes_of(tree: Any) -> list[tuple[int, ...]]:
    """Return the shape of one example in each tensor."""
    return [tuple(x.shape[1:]) for x in tensors_in(tree)]


def can_join(first: Any, second: Any) -> bool:
    """Return whether two batches hold nothing but tensors, with examples of the same shapes."""
    leaves = tree_leaves([first, second])
    plain = all(leaf is None or (isinstance(leaf, Tensor) and leaf.ndim) for leaf in leaves)
    return plain and shapes_of(first) == shapes_of(second)


def joined(trees: Sequence[Any]) -> Any:
    """Return one batch from several that `can_join`."""
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *trees)


def gathered(blocks: Sequence[tuple[Any, Any]], order: Any) -> tuple[Any, Any]:
    """Return the outputs and the targets of blocks that were taken in `order`, on the CPU.

    They are back in their own order if the blocks can be joined, and otherwise lists of blocks.
    """
    blocks = to_device(list(blocks), torch.device("cpu"))
    if not all(can_join(blocks[0], block) for block in blocks):
        return [output for output, _ in blocks], [target for _, target in blocks]
    places = torch.as_tensor(order).argsort()
    return map_tensors(lambda x: x[places], joined(blocks))
