"""Every block of commands or Python in the README and the manual runs, on a small schedule."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from families import SmallResNet
from palms import tongji, write_database
from PIL import Image
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.main import get_command
from typer.testing import CliRunner

import raynas
from raynas import api, zoo
from raynas.cli import app
from raynas.networks import blocks
from raynas.pipeline import rehearsal
from raynas.study.settings import RECIPES

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```" in page.read_text()
]
# What the tests' one Ray cannot give, and what would take long.
STAND_INS = {
    "s3://bucket/a": "bucket/a",
    "--address auto": "",
    "latency=5ms": "latency=500ms",
    "latency=9ms": "latency=900ms",
    "--time 20m": "--time 45s",
    "latency=2ms": "latency=200ms",
    "num_samples=200": "num_samples=4",
    "max_concurrent_trials=8": "max_concurrent_trials=1, reuse_actors=True",
    "scale.width=36": "scale.width=4",
    "scale.depth=20": "scale.depth=4",
    "--space darts": "--space darts --set scale.width=4 --set scale.depth=3",
    "timm:resnet50.a1_in1k": "timm:test_resnet.r160_in1k --set data.size=16",
    "--space nasbench201": "--space nasbench201 --set scale.depth=1",
    "--probes 100 --epochs 12": "--probes 3 --epochs 2",
    "--shape 3x32x32": "--shape 3x16x16",
    "--protocol mixed": "--protocol mixed --set size=32",
}
TINY = {
    "training": {"epochs": 2},
    "shrinking": {"stages": 1, "paths": 2},
    "search": {"evaluations": 2},
    "confirm": {"epochs": 1, "random": 0},
    "cluster": {"device": "cpu", "threads": 1, "trainers": 1, "evaluators": 0},
}


@pytest.fixture
def workplace(cluster, hub, tmp_path, monkeypatch):
    """The files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 16, 16, 3))):
        (folder := tmp_path / f"photos/{index % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    shutil.copytree("photos", "scans")
    create = api._create

    def tiny(inputs):
        trainings = 2 if inputs.settings.method == "random" else 0
        settings = inputs.settings.changed(TINY).changed({"confirm.trainings": trainings})
        if settings.has_baseline:
            brief = {"original_epochs": 0, "rivals": 2}
            settings = settings.changed({"elastic": brief, "confirm.trainings": 1, "time": None})
        return replace(inputs, settings=settings)

    monkeypatch.setattr(
        api, "_create", lambda f, inputs, *rest, **more: create(f, tiny(inputs), *rest, **more)
    )
    monkeypatch.setattr(
        "raynas.pipeline.job.fit_to_time", lambda settings, planned, _: planned(settings)
    )
    monkeypatch.setattr(rehearsal, "_SECONDS", 0.02)
    monkeypatch.setattr(rehearsal, "_LONGEST_TRIAL", 0)
    monkeypatch.setattr("raynas.engine.runtimes._SECONDS", 0)
    monkeypatch.setitem(RECIPES["default"], "epochs", 1)


def blocks_of(page):
    for kind, code in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    ):
        for old, new in STAND_INS.items():
            code = code.replace(old, new)
        yield kind, code


def vacate(out):
    shutil.rmtree(out[1] if out else "nothing", ignore_errors=True)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif program != ".":
        assert program == "raynas"
        vacate(re.search(r"--out (\S+)", line))
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(blocks_of(page))], ids=lambda page: page.stem
)
def test_a_page_s_blocks_run(page, workplace, monkeypatch):
    names = {"raynas": raynas, "torch": torch, "nn": nn, "tune": tune, "safetensors": safetensors}
    names |= vars(blocks) | {"__name__": "__main__"}
    names["train"] = lambda config: {"acc": config["lr"], "macs": config["width"]}
    if page.stem == "biometrics":
        write_database(Path("tongji"), tongji, samples=4)
        torch.save(zoo.create("fairnas-a").network.state_dict(), "official.pth")
    if page.stem == "pretrained":
        batch = torch.rand(8, 1, 8, 8), torch.arange(8)
        loaders = (DataLoader(TensorDataset(*map(torch.clone, batch)), 4) for _ in range(2))
        names |= dict(zip(["train_loader", "validation_loader"], loaders, strict=True))
        names |= {"model": SmallResNet(), "example": batch[0]}
    for kind, code in sorted(blocks_of(page), key=lambda block: block[0] != "yaml"):
        if kind == "yaml":
            Path("settings.yaml").write_text(code)
        elif kind == "python":
            vacate(re.search(r'out="(.*?)"', code))
            if exported := re.search(r'"(\S+)/exports/', code):
                raynas.export(exported[1])
            exec(code, names)
        elif kind == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_command(line)


def test_the_options_that_the_prose_names_exist():
    commands = get_command(app).commands
    options = {o for c in commands.values() for p in c.params for o in (*p.opts, *p.secondary_opts)}
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for span in re.findall(r"`([^`\n]+)`", page.read_text()):
            if script := re.match(r"(?:python )?(benchmarks/\S+\.py)", span):
                source = "".join(
                    f.read_text() for f in (ROOT / script[1], ROOT / "benchmarks/workloads.py")
                )
                assert all(f'"{option}"' in source for option in re.findall(r"--[a-z-]+", span)), (
                    span
                )
            elif command := re.match(r"raynas ([a-z]+)", span):
                assert command[1] in commands, span
                assert set(re.findall(r"--[a-z-]+", span)) <= options, span


def test_every_option_has_help():
    for command in get_command(app).commands.values():
        assert command.help and all(parameter.help for parameter in command.params)
