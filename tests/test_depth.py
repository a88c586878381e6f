"""16-bit images are scaled by the range of their set."""

import struct
import zlib

import numpy as np
import pytest
from test_data import encoded, load, write
from test_layouts import reopened

from raynas.data.sources import DataSettings, preprocessing

UNIT = np.random.default_rng(0).random((40, 8, 8, 3))
UNIT[:, 0, 0] /= 2
UNIT[3, 0, 0], UNIT[38, 0, 0] = 0, 1


def colour_png(values):
    """Pillow cannot write 16-bit colour."""
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    header = struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def scans(root, values, encode=encoded):
    return write(root, {f"{i // 20}/{i:02d}.png": encode(v) for i, v in enumerate(values)})


@pytest.mark.parametrize(("low", "high"), [(0, 1023), (0, 4095), (29_000, 31_000)])
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_the_set_s_range_fills_eight_bits(tmp_path, low, high, colour, stream):
    values = np.rint(low + (high - low) * UNIT).astype(np.uint16)[..., : 3 if colour else 1]
    scans(tmp_path, values, colour_png if colour else lambda v: encoded(v[..., 0]))
    dataset = load(tmp_path, stream=stream)
    assert dataset.settled() == {"size": (8, 8), "stream": stream, "range": (low, high)}
    for pixels in (dataset.images.pixels, reopened(tmp_path, dataset).images.pixels):
        np.testing.assert_allclose(pixels, (values - low) / (high - low) * 255, atol=0.501)
    stored = DataSettings(source=str(tmp_path), **dataset.settled())
    assert preprocessing(stored, dataset.shape[0])["range"] == (low, high)


def test_a_given_range_is_used_and_clips(tmp_path):
    values = np.rint(4095 * UNIT[..., 0]).astype(np.uint16)
    whole, window = (load(scans(tmp_path, values), range=r) for r in ((0, 65535), "1000,1255"))
    np.testing.assert_equal(whole.images.pixels[..., 0], np.rint(values / 257))
    np.testing.assert_equal(window.images.pixels[..., 0], values.clip(1000, 1255) - 1000)


def test_eight_bit_images_have_no_range(digits):
    stored = DataSettings(source="digits", **digits.settled())
    assert preprocessing(stored, 1) == {
        "mode": "L",
        "range": None,
        "centre": None,
        "size": (8, 8),
        "resampling": "bilinear",
        "divide_by": 255,
    }
