"""The line that tells a user which targets were read."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from raynas.data.masks import IGNORED

_FIRST = 7  # names that are shown of many
_RAREST = 3
_LONGEST_NAME = 60


def describe_classes(names: Sequence[str], labels: np.ndarray, validation: np.ndarray) -> str:
    """Return the classes with their counts. `validation` has the validation images' labels."""
    counts = np.bincount(labels, minlength=len(names))
    unscored = len(names) - len(np.unique(validation))
    return f"Classes: {_counted(names, counts, '{:,}'.format)}{_unscored(unscored)}"


def describe_numbers(names: Sequence[str], labels: np.ndarray) -> str:
    """Return each output's range and mean."""
    texts = [
        f"{_shown(name)} from {values.min():,g} to {values.max():,g}, mean {values.mean():,g}"
        for name, values in zip(names[:_FIRST], labels.T.astype(float), strict=False)
    ]
    if len(names) > _FIRST:
        texts.append(f"and {len(names) - _FIRST:,} more")
    return f"Targets: {'; '.join(texts)}"


def describe_tags(names: Sequence[str], labels: np.ndarray, validation: np.ndarray) -> str:
    """Return the tags with their counts, and how many an image has."""
    text = f"Tags: {_counted(names, np.count_nonzero(labels, axis=0), '{:,}'.format)}"
    text += f"; {labels.sum(1).mean():.1f} for each image"
    if untagged := np.count_nonzero(~labels.any(1)):
        text += f"; images without a tag: {untagged:,}"
    return text + _unscored(int(np.count_nonzero(~validation.any(0))))


def describe_masks(names: Sequence[str], counts: np.ndarray | None) -> str:
    """Return the classes of masks, with their shares if the pixels have been counted."""
    if counts is None:
        return f"Mask values: {', '.join(names)}"
    shares = counts / counts.sum()
    text = f"Mask values: {_counted(names, shares[: len(names)], '{:.1%}'.format)}"
    if shares[IGNORED]:
        text += f"; {shares[IGNORED]:.1%} of the pixels have no class"
    return text


def _counted(names: Sequence[str], amounts: np.ndarray, written: Callable[[float], str]) -> str:
    def listed(places: Iterable[int]) -> str:
        return ", ".join(f"{_shown(names[place])} ({written(amounts[place])})" for place in places)

    if len(names) <= _FIRST + _RAREST + 2:
        return listed(range(len(names)))
    rarest = listed(np.argsort(amounts, kind="stable")[:_RAREST])
    return f"{listed(range(_FIRST))} and {len(names) - _FIRST:,} more; the rarest: {rarest}"


def _unscored(count: int) -> str:
    return f"; {count:,} without validation images" if count else ""


def _shown(name: str) -> str:
    """Return a name in quotes if its ends would not be seen, and shortened if it is long."""
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
    return name if name and name == name.strip() and "," not in name else repr(name)
