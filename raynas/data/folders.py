"""A folder of class folders, or of folders for training, validation and testing that hold them."""

import os
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raynas.data.files import Files
from raynas.data.listing import Groups, Listing, numbered
from raynas.data.naming import (
    EXACT_SPLITS,
    is_container,
    says_unlabelled,
    spelling,
    split_of,
    splits_of,
    subject,
    words,
)
from raynas.data.splits import TEST, TRAIN
from raynas.data.tree import Tree
from raynas.errors import RaynasError

AS_CLASSES = "set data.literal=true if the subfolders are the classes"


class _Share(NamedTuple):
    """A class's images in one split."""

    name: str
    split: int
    tree: Tree


def list_folder(root: Tree, literal: bool) -> Listing:
    parts, unlabelled = (_exact_parts(root), []) if literal else _parts(root)
    shares = [share for part, split in parts.items() for share in _shares(part, split)]
    if len(parts) == 1 and not literal:
        shares = _split_within_classes(shares)
    counts = np.array([share.tree.count for share in shares], int)
    labels, classes = numbered([unicodedata.normalize("NFC", share.name) for share in shares])
    names = [tree.images for share in shares for tree in share.tree.walk()]
    return Listing(
        Files(root.path, pa.chunked_array(names, pa.large_binary()).combine_chunks()),
        labels.repeat(counts),
        classes,
        np.repeat([share.split for share in shares], counts),
        sum(len(share.tree.other_names()) for share in shares),
        groups=_groups(shares),
        left_out={f"images without labels in {tree.name}/": tree.count for tree in unlabelled},
        objections=tuple(
            f"{root.path / name} is a link that leads nowhere; mend or remove it"
            for tree in root.walk()
            for name in tree.broken
        ),
    )


def _exact_parts(root: Tree) -> dict[Tree, int]:
    parts = {tree: EXACT_SPLITS.get(tree.name.lower(), -1) for tree in root.folders}
    is_split = any(split == TRAIN and tree.folders for tree, split in parts.items())
    return parts if is_split and -1 not in parts.values() else {root: TRAIN}


def _parts(root: Tree) -> tuple[dict[Tree, int], list[Tree]]:
    """Return the folders that hold class folders, with their splits, and those without labels."""
    root = _unwrapped(root)
    named = dict(zip(root.filled, splits_of([tree.name for tree in root.filled]), strict=True))
    if not _are_splits(named):
        return {root: TRAIN}, []
    training = [tree for tree, split in named.items() if split == TRAIN]
    if not training:
        raise RaynasError(
            f"{root.path} has {_quoted([t for t in named if named[t]])}, but no folder for "
            f"training; put the training classes in one named train, or {AS_CLASSES}"
        )
    classes = {spelling(folder.name) for tree in training for folder in _unwrapped(tree).filled}
    parts = {}
    unlabelled = []
    for tree, split in named.items():
        inner = _unwrapped(tree, classes)
        if split == TRAIN and _is_flat(inner, set()):
            raise RaynasError(
                f"{tree.path} is named as a split, but its images have no classes; put them in "
                f"class folders, add a CSV file of their names and labels, or {AS_CLASSES}"
            )
        if _is_flat(inner, classes) and (split or says_unlabelled(tree.name)):
            unlabelled.append(tree)
        elif split is None:
            raise RaynasError(
                f"{root.path} has ready-made splits, and also {tree.name!r}, which is not train, "
                f"val or test; move it away, or {AS_CLASSES}"
            )
        else:
            parts[inner] = split
    return parts, unlabelled


def _are_splits(named: dict[Tree, int | None]) -> bool:
    """Tell splits from classes such as `train` beside `bus`, or `test_tube` beside `flask`."""
    inside = {tree: {spelling(f.name) for f in _unwrapped(tree).filled} for tree in named}
    inside = {tree: names if len(names) > 1 else set() for tree, names in inside.items()}
    splits = [tree for tree, split in named.items() if split is not None]
    for tree in splits:
        others = [other for other in named if other is not tree]
        if any(
            named[o] not in (None, named[tree]) and _are_a_pair(tree, o, inside) for o in others
        ):
            return True
        if inside[tree] & {spelling(other.name) for other in others}:
            return True
        if others and is_container(tree.name):
            if named[tree] == TEST and words(tree.name)[0].startswith("test"):
                return True
            # A class of trains has subfolders of its own, and so do the classes beside it.
            unlike = any(not inside[other] or inside[other] & inside[tree] for other in others)
            if named[tree] == TRAIN and inside[tree] and unlike:
                return True
    trains = bool(splits) and all(split == TRAIN for split in named.values())
    return trains and len(splits) > 1 and bool(set.intersection(*inside.values()))


def _are_a_pair(one: Tree, other: Tree, inside: dict[Tree, set[str]]) -> bool:
    """Tell whether two folders share classes, or have names that differ only in the split."""
    if subject(one.name) == subject(other.name) or inside[one] & inside[other]:
        return True
    return split_of(one.name) == TRAIN and bool(inside[one]) and not inside[other]


def _unwrapped(tree: Tree, classes: set[str] | None = None) -> Tree:
    """Return the innermost folder that holds all the images and is not a class."""
    while len(tree.filled) == 1:
        [inner] = tree.filled
        if not inner.filled or spelling(inner.name) in (classes or set()) - {spelling(tree.name)}:
            break
        holds_splits = any(split_of(folder.name) == TRAIN for folder in inner.filled)
        is_alone = len(tree.folders) == 1 and not len(tree.images)
        if not (is_alone or holds_splits or (is_container(inner.name) and not len(tree.images))):
            break
        tree = inner
    return tree


def _is_flat(tree: Tree, classes: set[str]) -> bool:
    """Tell whether a split's images are in no class folder. `test/images` is none."""
    if len(tree.filled) != 1:
        return not tree.filled
    name = tree.filled[0].name
    is_filler = is_container(name) or says_unlabelled(name) or name == tree.name
    return is_filler and spelling(name) not in classes


def _shares(part: Tree, split: int) -> list[_Share]:
    if len(part.images):
        loose = os.path.basename(next(part.image_names()))
        raise RaynasError(
            f"{part.path / loose} has no class; put each image in its class's folder, or add a "
            "CSV file of their names and labels"
        )
    for folder in part.folders:
        if not folder.count and split == TRAIN:
            raise RaynasError(f"the class folder {folder.path} holds no images")
    return [_Share(folder.name, split, folder) for folder in part.filled]


def _split_within_classes(shares: list[_Share]) -> list[_Share]:
    """Return `cat/train` and `cat/test` as splits, if every class is laid out so."""
    inner = [(share, folder) for share in shares for folder in share.tree.filled]
    names = sorted({folder.name for _, folder in inner})
    splits = dict(zip(names, splits_of(names), strict=True))
    if None in splits.values() or TRAIN not in splits.values():
        return shares
    if any(len(share.tree.images) for share in shares):
        return shares
    return [_Share(share.name, splits[folder.name] or TRAIN, folder) for share, folder in inner]


def _groups(shares: list[_Share]) -> Groups | None:
    """Return a group for each name of a subfolder, in whichever class and split it is.

    A subfolder that holds a whole class is a group only if another class has it as one, and its
    name is not one such as `images`.
    """
    chains = [_chain(share.tree) for share in shares]
    names = sorted({spelling(folder.name) for chain in chains for folder in chain[-1].filled})
    if not names:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    runs = []  # of rows, as a group's number and a length
    for chain in chains:
        sole = (
            spelling(chain[-1].name) if len(chain) > 1 and not is_container(chain[-1].name) else ""
        )
        runs.append((numbers.get(sole, -1), len(chain[-1].images)))
        runs += [(numbers[spelling(folder.name)], folder.count) for folder in chain[-1].filled]
    return Groups(np.repeat(*np.transpose(runs)))


def _chain(tree: Tree) -> list[Tree]:
    """Return a folder, and those within it that hold all of its images."""
    is_passage = len(tree.filled) == 1 and not len(tree.images)
    return [tree, *_chain(tree.filled[0])] if is_passage else [tree]


def _quoted(trees: list[Tree]) -> str:
    return " and ".join(repr(tree.name) for tree in trees)
