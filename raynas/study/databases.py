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
        """The rows of the templates, which also train, and of the probes.

        Templates are the first session's images, or the `most` first of each identity's. `mixed`
        moves each identity's first later image to them.
        """
        labels, first = self.dataset.images.labels, self.dataset.splits == TRAIN
        groups = 2 * labels + first
        order, place = np.argsort(groups, kind="stable"), np.empty(len(labels), int)
        place[order] = np.arange(len(labels)) - np.searchsorted(groups[order], groups[order])
        moved = ~first & (place == 0) & (protocol == "mixed")
        if not (probes := ~first & ~moved).any():
            raise RaynasError(
                f"{self.name} has one later image of each identity, so `mixed` leaves none to test"
            )
        enrolled = first & (place < (most or len(labels)))
        return np.flatnonzero(enrolled | moved), np.flatnonzero(probes)


def open_databases(given: Sequence[DataSettings]) -> Iterator[Database]:
    """Each is named for its folder or file, and if two would share that, for its parent's too."""
    parts = {
        (data.source, layout): data.model_copy(update={"layout": layout})
        for data in given
        for layout in variants(Path(data.source), data.layout or "")
    }

    def name(source: str, layout: str, depth: int) -> str:
        path, variant = Path(source), "" if "{" in layout else layout.partition(":")[2]
        path = path.with_suffix("") if path.is_file() else path
        detail = layout if depth > 2 else variant.upper()
        return f"{'/'.join(path.parts[-depth:])} {detail}".strip()

    for key, settings in parts.items():
        depth = next(
            (d for d in (1, 2) if Counter(name(*k, d) for k in parts)[name(*key, d)] == 1), 99
        )
        yield Database(name(*key, depth), settings, load_database(settings))
