"""Biometric databases: each image has an identity, and is of the first session or a later one.

In their listings the first session is the training split and the rest the test split. Rows go by
identity, then session, then sample.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raynas.data.curvature import REPRESENTATIONS, DepthFiles
from raynas.data.files import Files
from raynas.data.listing import Listing
from raynas.data.manifests import read_manifest
from raynas.data.naming import plain
from raynas.data.splits import TEST, TRAIN
from raynas.data.tree import is_image, scan
from raynas.errors import RaynasError, suggest

MANIFEST = "manifest"
HALVES = "halves"
_LAYOUTS = {  # Each has a pattern, and an example for messages.
    "tongji": (r"session[ _]?(?P<session>[12])/(?P<sample>\d+)", "session1/00001.bmp"),
    "polyu2": (r"PolyU_(?P<identity>\d+)_(?P<session>[FS])_(?P<sample>\d+)", "PolyU_001_F_01.bmp"),
    "polyu-ms": (
        r"(Multispectral_(?P<band>\w)/)?(?P<identity>\d+)/(?P<session>[12])_(?P<sample>\d+)_s",
        "Multispectral_G/001/1_01_s.bmp",
    ),
    "polyu-3d": (r"Sub3D_(?P<session>II?)_(?P<identity>\d+)_(?P<sample>\d+)", "Sub3D_I_1_0.dat"),
}
_VARIANTS = {"polyu-ms": ("r", "g", "b", "i"), "polyu-3d": REPRESENTATIONS}
_SESSION_WORDS = {
    **dict.fromkeys(["f", "i", "a", "first", "train", "gallery", "enrol", "enroll"], 1),
    **dict.fromkeys(["s", "ii", "b", "second", "test", "probe"], 2),
}


class _Sample(NamedTuple):
    name: str
    identity: str
    session: str | None
    order: Any


def checked_layout(layout: str) -> str:
    if "{" in layout:
        fields = re.findall(r"\{(.*?)\}", layout)
        known = {"identity", "session", "sample"}
        if "identity" not in fields or len(known & set(fields)) < len(fields):
            raise ValueError(
                "a pattern has {identity}, and may have {session} and {sample}, once each"
            )
        return layout.replace("\\", "/")
    layout = layout.lower()
    name, _, variant = layout.partition(":")
    names = [*_LAYOUTS, MANIFEST, HALVES]
    if name not in names:
        raise ValueError(
            f"there is no layout {name!r}; {suggest(name, names)} (or give a pattern, such as "
            "{identity}_{session}_{sample}.bmp)"
        )
    if variant and variant not in _VARIANTS.get(name, ()):
        raise ValueError(
            f"{name} comes as {', '.join(_VARIANTS.get(name, ['one']))}, not {variant}"
        )
    return layout


def variants(root: Path, layout: str) -> list[str]:
    """Return the databases that a layout finds in a folder, by band or representation."""
    found: Iterable[str] = REPRESENTATIONS if layout == "polyu-3d" else ()
    if layout == "polyu-ms" and root.is_dir():
        bands = {fields["band"] for fields in _matches(root, layout)[0].values()}
        found = sorted(band.lower() for band in bands if band)
    return [f"{layout}:{variant}" for variant in found] or [layout]


def list_database(source: Path, layout: str) -> Listing:
    if layout == MANIFEST:
        rows = read_manifest(source)
        return _listing(source.parent, [_Sample(*row, _natural(row[0])) for row in rows], source)
    if not source.is_dir():
        raise RaynasError(f"data={source} is not a folder")
    several = variants(source, layout)
    if len(several) > 1:
        raise RaynasError(f"{source} holds several databases; choose from {', '.join(several)}")
    kind, _, variant = ("", "", "") if "{" in layout else layout.partition(":")
    matches, ignored = _matches(source, kind or layout)
    samples = [
        _Sample(
            name,
            str((int(fields["sample"]) - 1) // 10 + 1) if kind == "tongji" else fields["identity"],
            fields.get("session"),
            _natural(fields.get("sample", name)),
        )
        for name, fields in matches.items()
        if "band" not in fields or variant in ("", (fields["band"] or "").lower())
    ]
    if not samples:
        example = _LAYOUTS[kind][1] if kind else layout
        raise RaynasError(f"no file in {source} fits the layout {layout}, as {example} would")
    listing = _listing(source, samples, source, variant if kind == "polyu-3d" else None)
    return replace(listing, ignored=ignored)


def in_halves(listing: Listing) -> Listing:
    """Return the listing with the first half of each class's images as its first session."""
    splits = np.full(len(listing.labels), TRAIN)
    for label, name in enumerate(listing.classes):
        rows = np.flatnonzero(listing.labels == label)
        if len(rows) < 2:
            raise RaynasError(f"the identity {name} has one image, so none for a second session")
        if isinstance(listing.reader, Files):
            rows = np.array(
                sorted(rows.tolist(), key=lambda row: _natural(listing.reader.name(row)))
            )
        splits[rows[(len(rows) + 1) // 2 :]] = TEST
    return replace(listing, splits=splits)


def _matches(root: Path, layout: str) -> tuple[dict[str, dict[str, Any]], int]:
    """Return the fields of each file that fits the layout, and the number of other files."""
    if layout in _LAYOUTS:
        pattern = _LAYOUTS[layout][0]
    else:
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+?)", re.escape(layout))
        pattern = pattern.replace(r"\*", "[^/]*")
    fits = re.compile(rf"(^|/){pattern}(\.[a-z0-9]+)??$", re.IGNORECASE).search
    tree = scan(root)
    names = [*tree.image_names(), *tree.other_names()]
    wanted = filter(
        lambda n: n.lower().endswith(".dat") if layout == "polyu-3d" else is_image(n), names
    )
    # A pattern's last field must not take in the file's suffix.
    found = {
        name: match.groupdict()
        for name in wanted
        if (match := fits(os.path.splitext(name)[0]) or fits(name))
    }
    return found, len(names) - len(found)


def _listing(
    root: Path, samples: list[_Sample], source: Path, representation: str | None = None
) -> Listing:
    numbers = _session_numbers({sample.session for sample in samples}, source)
    places: dict[tuple[Any, ...], _Sample] = {}
    listed: set[str] = set()
    for sample in samples:
        identity = _plain(sample.identity, source)
        place = _natural(identity), identity, numbers[sample.session], sample.order
        if sample.name in listed:
            raise RaynasError(f"{source} lists {sample.name} twice; an image is of one session")
        if (other := places.setdefault(place, sample)) is not sample:
            raise RaynasError(f"{other.name} and {sample.name} are the same sample; move one away")
        listed.add(sample.name)
    order = sorted(places)
    labels = {identity: i for i, identity in enumerate(dict.fromkeys(p[1] for p in order))}
    names = pa.array([os.fsencode(places[place].name) for place in order], pa.large_binary())
    first = min(numbers.values(), default=0)
    listing = Listing(
        DepthFiles(root, names, representation) if representation else Files(root, names),
        np.array([labels[place[1]] for place in order], int),
        list(labels),
        np.array([TRAIN if place[2] == first else TEST for place in order], int),
    )
    if None in numbers:
        return in_halves(listing)
    for split, which in ((TRAIN, "the first session"), (TEST, "a later session")):
        for label in np.setdiff1d(listing.labels, listing.labels[listing.splits == split])[:1]:
            example = listing.reader.name(int(np.argmax(listing.labels == label)))
            raise RaynasError(
                f"the identity {listing.classes[label]} (of {example}) has no image in {which} of "
                f"{source}; add its images, or remove the others"
            )
    return listing


def _plain(identity: str, source: Path) -> str:
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", identity):
        raise RaynasError(
            f"{source} has the identity {identity}, which may have been rounded; format that "
            "column as text"
        )
    return plain(identity)


def _session_numbers(sessions: set[str | None], source: Path) -> dict[str | None, int]:
    numbers: dict[str | None, int] = {}
    for session in sessions:
        word = re.sub(r"^\D*?(?=\d)|session|[ _-]|[.,]0+$", "", (session or "0").lower())
        if not word.isdecimal() and word not in _SESSION_WORDS:
            raise RaynasError(f"{source} has the session {session!r}; number them 1 and 2")
        numbers[session] = _SESSION_WORDS.get(word) or int(word)
    return numbers


def _natural(text: str) -> tuple[Any, ...]:
    """Return a sorting key by which 2 comes before 10."""
    parts = re.split(r"(\d+)", text)
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))
