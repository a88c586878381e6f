"""From a batch as a user's loader gives it, to a network's input and a target."""

import random
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from raynas.errors import RaynasError
from raynas.trees import tensors_in

Splitter = Callable[[Any], tuple[Any, Any]]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def input_and_target(batch: Any, split: Splitter | None = None) -> tuple[Any, Any]:
    """Return a batch's input and its target, by the user's `split` or else by its form.

    A tuple's last entry is the target. A dict's is under one of the usual keys, and its other
    tensors are the input. An input with a single part is that part alone.
    """
    if split:
        inputs, target = split(batch)
    elif isinstance(batch, Mapping):
        keys = [key for key in _TARGET_KEYS if key in batch]
        if len(keys) != 1:
            raise RaynasError(
                f"a batch has the keys {list(batch)}, and exactly one of {list(_TARGET_KEYS)} must "
                "be its target; otherwise give the task split=lambda batch: (input, target)"
            )
        inputs = {key: x for key, x in _plain(batch).items() if key != keys[0] and tensors_in(x)}
        inputs = next(iter(inputs.values())) if len(inputs) == 1 else inputs
        target = batch[keys[0]]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        inputs, target = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    else:
        raise RaynasError(
            f"a batch is a {type(batch).__name__} with no target; make it (input, target), or "
            "give the task split=lambda batch: (input, target)"
        )
    inputs = _plain(inputs)
    if not any(x.ndim for x in tensors_in(inputs)):
        raise RaynasError(
            f"a batch's input is a {type(inputs).__name__} without a tensor in it; give the loader "
            "a collate_fn that turns it into tensors"
        )
    return inputs, _plain(target)


@contextmanager
def running_user_code(name: str, rng: np.random.Generator) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch for the block, and explain its errors."""
    seed = int(rng.integers(2**32))
    python = random.getstate()
    numpy = np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        except RaynasError:
            raise
        except Exception as error:
            message = f"loading the {name} data raised {error!r} on {socket.gethostname()}"
            raise RaynasError(message) from error
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _plain(tree: Any) -> Any:
    """Return it with dicts in place of other mappings, such as a tokenizer's `BatchEncoding`."""
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map(_plain, tree))
    return (
        torch.tensor(tree) if isinstance(tree, np.ndarray) and tree.dtype.kind in "biufc" else tree
    )
