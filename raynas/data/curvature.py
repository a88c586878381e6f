"""Depth maps as grey images of their curvature: MCI, GCI, ST and CST (Zhang et al., 2009)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy

from raynas.data.files import Files
from raynas.errors import RaynasError

REPRESENTATIONS = ("mci", "gci", "st", "cst")
_SIDE = 128

_SMOOTH = np.array([1, 6, 15, 20, 15, 6, 1]) / 64
# Least-squares fits of a quadratic to seven points: its mean, and its first and second derivative.
_FITS = np.ones(7) / 7, np.arange(-3, 4) / 28, np.array([5, 0, -3, -4, -3, 0, 5]) / 42
_REACH = 6
_FLAT = 0.030, 0.015  # of H and K, in twice their standard deviation


def curvatures(depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the Gaussian curvature at each point, in units of a pixel."""

    def filtered(x: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        return scipy.ndimage.correlate1d(scipy.ndimage.correlate1d(x, down, 0), across, 1)

    # The slope goes on past the border, which would otherwise be a sharp edge.
    padded = np.pad(np.asarray(depth, float), _REACH, "reflect", reflect_type="odd")
    smooth = filtered(padded, _SMOOTH, _SMOOTH)
    inside = (slice(_REACH, -_REACH),) * 2
    x, y, xx, yy, xy = (
        filtered(smooth, _FITS[down], _FITS[across])[inside]
        for down, across in ((0, 1), (1, 0), (0, 2), (2, 0), (1, 1))
    )
    stretch = 1 + x**2 + y**2
    mean = ((1 + y**2) * xx - 2 * x * y * xy + (1 + x**2) * yy) / (2 * stretch**1.5)
    gaussian = (xx * yy - xy**2) / stretch**2
    return mean.round(12), gaussian.round(12)  # so that rounding errors have no sign


def surface_types(mean: np.ndarray, gaussian: np.ndarray) -> np.ndarray:
    """Return each point's type of surface, from 1 to 9.

    The types are peak, ridge, saddle ridge, none, flat, minimal, pit, valley and saddle valley.
    """
    h, k = (
        np.sign(c) * (abs(c) >= 2 * c.std() * flat)
        for c, flat in zip((mean, gaussian), _FLAT, strict=True)
    )
    return (3 * h - k + 5).astype(int)


def curvature_image(depth: np.ndarray, representation: str) -> np.ndarray:
    mean, gaussian = curvatures(depth)
    if representation == "st":
        grey = (surface_types(mean, gaussian) - 1) / 8
    elif representation == "cst":  # an assumption: four classes, by the two signs
        grey = (2 * (mean > 0) + (gaussian <= 0)) / 3
    else:
        c = mean if representation == "mci" else gaussian
        grey = 0.5 + (c - c.mean()) / (8 * c.std() or 1)
    return np.rint(255 * grey.clip(0, 1)).astype(np.uint8)


class DepthFiles(Files):
    """Files of 128x128 little-endian float32 values, with no header."""

    def __init__(self, root: Path, names: pa.Array, representation: str) -> None:
        super().__init__(root, names)
        self._representation = representation

    def take(self, rows: np.ndarray) -> Iterator[np.ndarray]:  # type: ignore[override]
        for file in map(Path, super().take(rows)):
            size = file.stat().st_size
            whole = 4 * _SIDE**2
            if size != whole:
                raise RaynasError(
                    f"the depth file {file} has {size:,} bytes, not {whole:,}; it is truncated, or "
                    f"not a {_SIDE}x{_SIDE} region"
                )
            depth = np.fromfile(file, "<f4")
            if not (abs(depth) < 1e9).all():
                raise RaynasError(f"the depth file {file} has values that are not depths")
            yield curvature_image(depth.reshape(_SIDE, _SIDE), self._representation)[..., None]
