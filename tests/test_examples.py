"""The segmentation, audio and text examples, run as scripts on small made-up data."""

import io
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import raynas
from raynas.request.settings import merged

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {
    "shrinking": {"stages": 1, "paths": 8},
    "search": {"evaluations": 8, "population": 4},
    "confirm": {"trainings": 1, "epochs": 12},
    "training": {"epochs": 6},
    "cluster": {"threads": 1, "trainers": 1, "evaluators": 0},
    "progress": False,
}


@pytest.fixture
def run_example(cluster, tmp_path, monkeypatch, capsys):
    """Return a function that runs a script with a small budget.

    It returns the script's result, its test loader, and the best network loaded from an export.
    """
    search = raynas.search

    def small_search(space, data, **settings):
        return search(space, data, **merged(settings, SMALL))

    def run(name, data):
        script = str(EXAMPLES / name)
        monkeypatch.setattr(raynas, "search", small_search)
        monkeypatch.setattr(sys, "argv", [script, str(data), str(tmp_path / "run")])
        variables = runpy.run_path(script, run_name="__main__")
        result = variables["result"]
        assert capsys.readouterr().out.count(" MACs: ") == len(result.front)
        exported = torch.export.load(raynas.export(result)).module()
        return result, variables["load_data"](data)["test"], exported

    return run


def write_rows(file, rows):
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file


def as_png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "png")
    return content.getvalue()


def as_wav(samples):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(8000)
        file.writeframes(samples.astype("<i2").tobytes())
    return content.getvalue()


def test_the_segmentation_example_finds_bright_squares(run_example, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for _ in range(160):
        top, left = rng.integers(20, size=2)
        mask = np.zeros((32, 32), np.uint8)
        mask[top : top + 12, left : left + 12] = 255
        image = mask[..., None] // 2 + rng.integers(90, size=(32, 32, 3), dtype=np.uint8)
        rows.append({"image": as_png(image), "mask": as_png(mask)})
    file = write_rows(tmp_path / "squares.parquet", rows)

    result, test, exported = run_example("segmentation.py", file)
    assert result.test_score > 0.8  # marking every pixel would score 0.14
    images, masks = next(iter(test))
    marked, true = exported(images) > 0, masks.bool()
    assert (marked & true).sum() / (marked | true).sum() > 0.8


def test_the_audio_example_tells_tones_apart(run_example, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for take in range(26):
        for label in range(10):
            seconds = np.arange(rng.integers(3000, 9000)) / 8000
            tone = np.sin(2 * np.pi * 300 * (label + 1) * seconds)
            samples = 8000 * tone + rng.normal(0, 500, len(tone))
            rows.append({"audio": as_wav(samples), "label": label, "take": take})
    file = write_rows(tmp_path / "tones.parquet", rows)

    result, test, exported = run_example("audio.py", file)
    assert result.test_score > 0.9 and len(test.dataset) == 50
    spectrograms, labels = next(iter(test))
    assert (exported(spectrograms).argmax(1) == labels).float().mean() > 0.9


def test_the_text_example_finds_the_word_that_gives_the_topic(run_example, tmp_path):
    rng = np.random.default_rng(0)
    fillers = ["please", "help", "with", "my", "the", "today", "?"]
    for split, count in {"train": 500, "test": 60}.items():
        rows = []
        for topic in rng.choice(["card", "fee", "loan", "pin", "refund"], count).tolist():
            words = [topic, *rng.choice(fillers, rng.integers(2, 8))]
            rows.append({"text": " ".join(rng.permutation(words)), "label": topic})
        write_rows(tmp_path / f"banking77_{split}.parquet", rows)

    result, test, exported = run_example("text.py", tmp_path)
    assert result.test_score > 0.9
    batch = next(iter(test))
    logits = exported(tokens=batch["tokens"], mask=batch["mask"])
    assert (logits.argmax(1) == batch["labels"]).float().mean() > 0.9

    # Further padding changes nothing, and the export takes texts of another length.
    tokens = torch.nn.functional.pad(batch["tokens"], (0, 5))
    torch.testing.assert_close(exported(tokens=tokens, mask=tokens > 0), logits, atol=1e-4, rtol=0)
