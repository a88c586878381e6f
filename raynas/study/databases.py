"""A study's databases, and which of their images each protocol enrols and tests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raynas.data.dataset import Dataset, load_database
from raynas.data.sessions import variants
from raynas.data.sources import DataSettings
from raynas.data.splits import TRAIN
from raynas.errors import RaynasError
from raynas.study.settings import Protocol


@dataclass(frozen=True)
class Database:
    name: str
    settings: DataSettings
    dataset: Dataset

    def split(self, protocol: Protocol, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the templates, which also train, and the rows of the probes.

        Templates are the first session's images, or the `most` first of each identity's. `mixed`
        moves each identity's first later image to them.
        """
        labels = self.dataset.images.labels
        first = self.dataset.splits == TRAIN
        groups = 2 * labels + first
        order = np.argsort(groups, kind="stable")
        place = np.empty(len(labels), int)  # among its identity's first or later images
        place[order] = np.arange(len(labels)) - np.searchsorted(groups[order], groups[order])
        moved = ~first & (place == 0) & (protocol == "mixed")
        probes = ~first & ~moved
        if not probes.any():
            raise RaynasError(
                f"{self.name} has one later image of each identity, so `mixed` leaves none to test"
            )
        enrolled = first & (place < (most or len(labels)))
        return np.flatnonzero(enrolled | moved), np.flatnonzero(probes)


def open_databases(given: Sequence[DataSettings]) -> Iterator[Database]:
    """Yield the databases, each named for its folder or file.

    If two would share a name, it also includes the parent folder's.
    """
    parts = {
        (data.source, layout): data.model_copy(update={"layout": layout})
        for data in given
        for layout in variants(Path(data.source), data.layout or "")
    }

    def name(source: str, layout: str, depth: int) -> str:
        path = Path(source)
        if path.is_file():
            path = path.with_suffix("")
        variant = "" if "{" in layout else layout.partition(":")[2]
        detail = layout if depth > 2 else variant.upper()
        return f"{'/'.join(path.parts[-depth:])} {detail}".strip()

    def distinct_name(source: str, layout: str) -> str:
        for depth in (1, 2):
            names = Counter(name(*key, depth) for key in parts)
            if names[name(source, layout, depth)] == 1:
                return name(source, layout, depth)
        return name(source, layout, 99)  # the whole path

    for (source, layout), settings in parts.items():
        yield Database(distinct_name(source, layout), settings, load_database(settings))
