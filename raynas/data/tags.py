"""Targets for multi-label classification, from lists of tags or from columns of 0 and 1."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from raynas.data.cells import Cells, are_flags, as_flag, is_missing, spread
from raynas.data.listing import as_text
from raynas.errors import RaynasError

_SEPARATORS = "|;,"  # an earlier one is preferred, and spaces separate where there is none
_LIST = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
_MOST_CELLS = 2**30  # of the float32 targets, which is 4 GB


def read_tags(cells: Cells, names: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Return float32 [rows, tags] of 0 and 1, and the sorted tags. Integers may index `names`."""
    if len(cells.columns) == 1:
        [(name, values)] = cells.columns.items()
        _check_commas(cells, name)
        lists = split_tags(values)
        vectors = spread(cells._replace(columns={name: list(lists)}))
        if len(vectors.columns) > 1 and all(map(are_flags, vectors.columns.values())):
            return _from_flags(vectors)
        if not are_flags(values):
            known = {str(index): tag for index, tag in enumerate(names)}
            return _from_lists([[known.get(tag, tag) for tag in tags] for tags in lists], name)
    return _from_flags(cells)


def split_tags(values: Sequence[Any]) -> list[list[str]]:
    """Return the tags in each cell, by the one separator that the column uses."""
    text = "".join(value for value in values if isinstance(value, str))
    separator = next((mark for mark in _SEPARATORS if mark in text), None)
    return [_tags(value, separator) for value in values]


def is_list(text: str) -> bool:
    """Tell whether a text is a list as Python, JSON or NumPy writes it."""
    return bool(_LIST.fullmatch(text))


def _check_commas(cells: Cells, name: str) -> None:
    """Refuse a few commas among tags that spaces separate, as they would join all the others."""
    texts = {
        row: value
        for row, value in enumerate(cells.columns[name])
        if isinstance(value, str) and not is_list(value)
    }
    commas = [row for row, text in texts.items() if "," in text]
    spaced = sum(" " in text and "," not in text for text in texts.values())
    if 0 < len(commas) < spaced / 10 and not re.search("[|;]", "".join(texts.values())):
        raise RaynasError(
            f"{cells.place(commas[0])} has a comma in {texts[commas[0]]!r}, but most rows have "
            "only spaces; remove it, or separate tags with ';' if they hold spaces"
        )


def _tags(value: Any, separator: str | None) -> list[str]:
    if is_missing(value):
        return []
    if not isinstance(value, str):
        items = value if isinstance(value, list) else [value]
    elif not is_list(value):
        items = value.split(separator)
    elif re.search("[,'\"]", value):
        items = ["".join(groups) for groups in _ITEM.findall(value[1:-1])]
    else:
        items = value[1:-1].split()
    return [as_text(item).strip() for item in items if not is_missing(item)]


def _from_lists(lists: list[list[str]], column: str) -> tuple[np.ndarray, list[str]]:
    tags = sorted({tag for row in lists for tag in row})
    if all(tag.isdecimal() for tag in tags):
        tags.sort(key=int)
    if len(lists) * len(tags) > _MOST_CELLS:
        raise RaynasError(
            f"the column {column!r} has {len(tags):,} different tags, too many for "
            f"{len(lists):,} images; remove the rare ones, or set data.label_column to another"
        )
    places = {tag: place for place, tag in enumerate(tags)}
    labels = np.zeros((len(lists), len(tags)), np.float32)
    for row, found in enumerate(lists):
        labels[row, [places[tag] for tag in found]] = 1
    return labels, tags


def _from_flags(cells: Cells) -> tuple[np.ndarray, list[str]]:
    tags = sorted(cells.columns)
    labels = np.zeros((len(cells.columns[tags[0]]), len(tags)), np.float32)
    for place, tag in enumerate(tags):
        for row, value in enumerate(cells.columns[tag]):
            flag = as_flag(value)
            if flag is None and not is_missing(value):
                raise RaynasError(f"{cells.place(row)} has the {tag} {value!r}; write 0 or 1 there")
            labels[row, place] = bool(flag)
    return labels, tags
