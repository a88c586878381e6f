"""Images and their masks in folders, paired by their names."""

import os
import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from raynas.data.columns import grouped
from raynas.data.files import named_files
from raynas.data.listing import Listing, list_masked
from raynas.data.naming import MASK_WORDS, is_container, names_masks, spelling, split_of
from raynas.data.rows import splits_by_folder
from raynas.data.splits import TRAIN
from raynas.data.tree import Tree
from raynas.errors import RaynasError


def _affix(*words: str) -> re.Pattern[str]:
    """Return a pattern for one of the words at either end of a stem, with its separator."""
    either = "|".join(sorted(words, reverse=True))
    return re.compile(rf"(?:[\W_]+|(?<=\d))(?:{either})$|^(?:{either})(?:[\W_]+|(?=\d))")


_MASK_AFFIX = _affix(*MASK_WORDS)
_ROLE_AFFIX = _affix(*MASK_WORDS, "image", "img")


class _Key(NamedTuple):
    """What the paths of an image and its mask have in common."""

    split: int | None
    folders: str
    stem: str


def paired_masks(tree: Tree) -> list[str]:
    """Return the files that are masks of others, if at least half of the images have one."""
    images, masks = _by_role(tree)
    keys = set(map(_key, images)) if masks else set()
    paired = [mask for mask in masks if _key(mask) in keys]
    return paired if 2 * len(paired) >= len(images) else []


def list_mask_folders(tree: Tree, skip_unlabelled: bool) -> Listing:
    """Return the images with their masks. A held-out split without any masks is left out."""
    images, masks = _by_role(tree)
    if not images or not masks:
        raise RaynasError(
            f"{tree.path} has no images with masks; put masks/ beside images/, or x_mask.png "
            "beside each x.png, or give a table with a column of masks"
        )
    pairs = _pairs(images, masks)
    labelled = {TRAIN, None, *(_key(image).split for image in pairs)}
    lacking = [image for image in images if image not in pairs and _key(image).split in labelled]
    if not pairs or (lacking and not skip_unlabelled):
        raise RaynasError(
            f"{tree.path / (lacking or images)[0]} has no mask ({len(images) - len(pairs):,} "
            "images have none); add one of the same name, or leave such images out with "
            "data.unlabelled=skip"
        )
    splits = splits_by_folder(list(pairs), [""] * len(pairs))
    folders = [_key(image).folders for image in pairs]
    groups = grouped(folders, "") if len(set(folders)) > 1 else None
    readers = named_files(tree.path, pairs), named_files(tree.path, pairs.values())
    return replace(
        list_masked(*readers, len(pairs)),
        splits=None if splits is None else np.array(splits),
        groups=groups and groups._replace(folders="the subfolders"),
        left_out={
            "images without masks": len(images) - len(pairs),
            "masks without images": len(masks) - len(set(pairs.values())),
        },
    )


def _by_role(tree: Tree) -> tuple[list[str], list[str]]:
    """Return the images and the masks. Masks are known by their folders, or else by their names."""
    names = list(tree.image_names())
    masks = {name for name in names if _holds_masks(os.path.dirname(name))}
    if len(masks) in (0, len(names)):
        masks = {name for name in names if _MASK_AFFIX.search(_stem(name))}
    return [name for name in names if name not in masks], sorted(masks)


def _pairs(images: list[str], masks: list[str]) -> dict[str, str]:
    """Return each image's mask. The folders need only agree where images share a stem."""
    stems = [_key(image).stem for image in images]
    are_distinct = len(set(stems)) == len(stems)
    by_key: dict[_Key, list[str]] = {}
    by_stem: dict[str, list[str]] = {}
    for mask in masks:
        by_key.setdefault(_key(mask), []).append(mask)
        by_stem.setdefault(_key(mask).stem, []).append(mask)
    pairs = {}
    for image, stem in zip(images, stems, strict=True):
        found = by_key.get(_key(image), by_stem.get(stem, []) if are_distinct else [])
        if len(found) > 1:
            raise RaynasError(f"{image} has two masks, {found[0]} and {found[1]}; move one away")
        if found:
            pairs[image] = found[0]
    return pairs


def _key(name: str) -> _Key:
    return _Key(*_place(os.path.dirname(name)), _ROLE_AFFIX.sub("", _stem(name)))


def _stem(name: str) -> str:
    return spelling(os.path.splitext(os.path.basename(name))[0])


@cache
def _holds_masks(folder: str) -> bool:
    return any(map(names_masks, folder.split("/")))


@cache
def _place(folder: str) -> tuple[int | None, str]:
    """Return a folder's split, and its path without parts such as `images`, `masks` and `train`."""
    parts = [part for part in folder.split("/") if not (is_container(part) or names_masks(part))]
    return split_of(folder), spelling("/".join(parts))
