"""Drawn palms: dark curves on skin, seen with a known shift, rotation and lighting."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def palm(identity, shift=(0, 0), angle=0, gain=1, slope=0, noise=0):
    """uint8 [128, 128]. All palms have their three main lines in about the same places."""
    rng, image = np.random.default_rng(identity), Image.new("L", (384, 384), 170)
    main = [np.add([[60, 120], [190, 150], [330, 90]], [0, lower]) for lower in (0, 55, 120)]
    curves = [(points + rng.normal(0, 12, (3, 2)), 7, 90) for points in main]
    curves += [(rng.uniform(30, 354, 2) + rng.normal(0, 35, (3, 2)), 4, 135) for _ in range(90)]
    t = np.linspace(0, 1, 12)[:, None]
    for (a, b, c), width, grey in curves[::-1]:
        points = (1 - t) ** 2 * a + 2 * t * (1 - t) * b + t**2 * c
        ImageDraw.Draw(image).line(points.ravel().tolist(), grey, width)
    moved = image.rotate(angle, Image.BILINEAR, translate=(2 * shift[0], 2 * shift[1]))
    pixels = np.asarray(moved.crop((64, 64, 320, 320)).filter(ImageFilter.BoxBlur(2)).reduce(2))
    lit = pixels * (gain + slope * np.linspace(-1, 1, 128))
    grain = np.random.default_rng(abs(hash((identity, *shift, angle)))).normal(0, noise, lit.shape)
    return (lit + grain).clip(0, 255).astype(np.uint8)


def capture(identity, rng, later):
    """Later sessions are lit otherwise, and placed less alike."""
    reach, gain = (7, 0.7) if later else (2, 1)
    shift = tuple(rng.integers(-reach, reach + 1, 2).tolist())
    return palm(identity, shift, rng.uniform(-3, 3), gain, rng.uniform(-0.2, 0.2) * later, 3)


def write_database(root, name, identities=(1, 2, 3), samples=3):
    """`name(identity, session, sample)` gives each file's; sessions and samples count from 1."""
    rng, rows = np.random.default_rng(0), []
    for identity in identities:
        for session in (1, 2):
            for sample in range(1, samples + 1):
                file = root / name(identity, session, sample)
                file.parent.mkdir(parents=True, exist_ok=True)
                pixels = capture(identity, rng, session == 2)
                if file.suffix == ".dat":
                    (pixels / 100).astype("<f4").tofile(file)
                else:
                    Image.fromarray(pixels).save(file)
                rows.append((file.relative_to(root).as_posix(), identity, session))
    return rows


def tongji(identity, session, sample):
    return f"session{session}/{10 * (identity - 1) + sample:05d}.bmp"
