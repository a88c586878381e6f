"""Resized and re-encoded copies of an image, found from thumbnails in O(n log n) time.

Two images are copies if their thumbnails differ little for their contrast, are much nearer to
each other than to the images around them, and agree in their finer detail. The last two tests
keep apart images that are all alike, such as X-rays, palms or handwriting.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_SIDE = 8
_COLOUR_SIDE = 2
_COARSE = _SIDE**2 + 2 * _COLOUR_SIDE**2  # bytes: brightness, then two colour differences
_DETAIL_SIDE = 32
_DETAIL = 56  # the finer detail is projected onto so many random directions
_UNIT = 32  # the value of detail at full strength
THUMBNAIL = _COARSE + _DETAIL
_YUV = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)

# Distances are root mean squares, in grey levels. Copies meet three limits.
# Their distance is at most `_FLOOR` plus this share of their contrast.
_FLOOR = 1.0
_OF_CONTRAST = 0.05
# It is also at most this share of the distance to the `_MOST`th nearest image.
_OF_CROWD = 0.2
# Their detail differs by at most this share of its strength.
_OF_DETAIL = 0.5
_MOST = 32  # copies of one image
_LEAF = 256
_TREES = 5


def thumbnails(pixels: np.ndarray) -> np.ndarray:
    """Return uint8 [images, THUMBNAIL] for uint8 [images, height, width, 1 or 3]."""
    count, height, width, _ = pixels.shape
    planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
    planes = np.broadcast_to(planes, (count, 3, height, width))
    yuv = (_YUV @ planes.reshape(count, 3, -1)).reshape(planes.shape)
    side = min(max(min(height, width) // 2, _SIDE), _DETAIL_SIDE)
    detail = _blurred(yuv[:, 0], side) - _blurred(yuv[:, 0], side, 2)
    # The floor keeps the rounding errors of a smooth image from counting as its detail.
    detail /= np.sqrt((detail**2).mean(1, keepdims=True) + _FLOOR**2)
    parts = [
        _blurred(yuv[:, 0], _SIDE),
        _blurred(yuv[:, 1:], _COLOUR_SIDE) + 128,
        detail @ _directions(side) * _UNIT + 128,
    ]
    return np.rint(np.hstack(parts)).clip(0, 255).astype(np.uint8)


def find_copies(thumbs: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a number for each image, which its copies among `rows` share, or -1 if it has none."""
    rng = np.random.default_rng(0)
    found = np.empty((0, 3))
    for _ in range(_TREES if len(rows) > _LEAF else 1):
        found = np.vstack([found, *(_links(thumbs, leaf) for leaf in _leaves(thumbs, rows, rng))])
        pairs = found[:, 0] * len(thumbs) + found[:, 1]
        found = found[np.unique(pairs, return_index=True)[1]]
    ends = found[:, :2].astype(int)
    slack = found[:, 2]
    # A set that is most of its class is what the class looks like.
    largest = (np.bincount(labels)[labels] // 2).clip(4, _MOST)
    for limit in (0.5, 0.25, 0.125, -1, -1):
        graph = coo_array((np.ones(len(ends)), tuple(ends.T)), (len(thumbs),) * 2)
        sets = connected_components(graph, directed=False)[1]
        sizes = np.bincount(sets)[sets]
        allowed = np.zeros(len(thumbs), int)
        np.maximum.at(allowed, sets, largest)
        chained = sizes > allowed[sets]
        if not chained.any():
            break
        kept = ~chained[ends[:, 0]] | (slack <= limit)  # a chain keeps only its closer links
        ends = ends[kept]
        slack = slack[kept]
    return np.where(sizes > 1, sets, -1)


def _blurred(planes: np.ndarray, side: int, blur: int = 1) -> np.ndarray:
    """Return a flat row for each image, with its last two axes reduced to `side`."""
    down, across = (_weights(length, side, blur) for length in planes.shape[-2:])
    return (down @ planes @ across.T).reshape(len(planes), -1)


@cache
def _weights(length: int, side: int, blur: int) -> np.ndarray:
    """Return Gaussian weights [side, length], wide enough to hide the blur of resizing."""
    cell = length / side
    offsets = np.arange(length) + 0.5 - (np.arange(side)[:, None] + 0.5) * cell
    weights = np.exp(-2 * (offsets / (blur * max(cell, 1))) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _directions(side: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((side**2, _DETAIL), np.float32) / side


def _leaves(thumbs: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield small sets of rows, halved along random directions. Copies are seldom parted."""
    if len(rows) <= _LEAF:
        yield rows
        return
    one, other = thumbs[rng.choice(rows, 2, replace=False), :_COARSE].astype(np.float32)
    direction = one - other + rng.standard_normal(_COARSE, np.float32)
    blocks = np.array_split(rows, len(rows) // 2**14 + 1)  # to keep the floats few
    heights = np.concatenate([thumbs[block, :_COARSE] @ direction for block in blocks])
    for half in np.array_split(rows[np.argsort(heights, kind="stable")], 2):
        yield from _leaves(thumbs, half, rng)


def _links(thumbs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return [links, 3]: two rows that are copies, and their distance as a share of its limit."""
    rows = np.sort(rows)
    # Centring the values keeps all the sums below exact in float32.
    points = thumbs[rows, :_COARSE].astype(np.float32) - 128
    norms = (points**2).sum(1)
    squares = norms[:, None] + norms - 2 * points @ points.T
    limits = (_FLOOR + _OF_CONTRAST * points[:, : _SIDE**2].std(1)) ** 2 * _COARSE
    near = np.flatnonzero((squares <= limits[:, None]).sum(1) > 1)
    if len(rows) < 2 or not len(near):
        return np.empty((0, 3))
    rank = min(_MOST, max(len(rows) // 2 - 1, 1))
    crowds = np.partition(squares[near], rank, axis=1)[:, rank]
    limits = np.minimum(limits[near], _OF_CROWD**2 * crowds)
    squares = squares[np.ix_(near, near)]
    limits = np.minimum(limits[:, None], limits)
    one, other = np.nonzero(np.triu(squares < limits, 1))
    slack = np.sqrt(squares[one, other] / limits[one, other])
    one, other = rows[near[one]], rows[near[other]]
    detail = thumbs[one, _COARSE:].astype(np.float32) - thumbs[other, _COARSE:]
    agree = (detail**2).mean(1) <= (_OF_DETAIL * _UNIT) ** 2
    return np.column_stack([one, other, slack])[agree]
