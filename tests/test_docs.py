"""The manual and the examples stay true."""

import re
from pathlib import Path

import numpy as np
import pytest
from processes import Command

from raynas.inputs.spaces import build_supernet
from raynas.request.files import read_settings
from raynas.request.settings import Settings, parse_settings
from raynas.space.limits import Feasible

ROOT = Path(__file__).parents[1]
NEED_DATA = {"audio", "segmentation", "text"}  # test_examples.py runs these on data that it makes
SCRIPTS = sorted(path for path in ROOT.glob("examples/*.py") if path.stem not in NEED_DATA)


def settings_rows(section=Settings, prefix=""):
    for name, field in section.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from settings_rows(field.annotation, f"{name}.")
        else:
            default = field.default
            if isinstance(default, tuple):
                default = ",".join(default)
            shown = f"{default:.3g}" if isinstance(default, float) else str(default).lower()
            shown = f"`{shown}`" if isinstance(default, str | int | float) else ""
            yield f"| `{prefix}{name}` | {shown} | {field.description} |"


def test_the_settings_page_lists_every_setting_as_it_is():
    page = (ROOT / "docs/settings.md").read_text().splitlines()
    assert [line for line in page if line.startswith("| `")] == list(settings_rows())


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_parses_and_its_space_has_paths_within_its_limit(recipe):
    settings = parse_settings(read_settings(recipe), {"data": "digits"})
    shape = (3, *(settings.data.size or (32, 32)))
    space = build_supernet(settings.space, settings.scale, shape, 1000, 0).space
    feasible = Feasible(space, settings.limits)
    assert len(feasible.unseen(1000, np.random.default_rng(0), ())) == 1000
    assert settings.training.flip


@pytest.mark.parametrize("example", SCRIPTS, ids=lambda path: path.stem)
def test_an_example_runs_and_finds_a_good_model(example, preloading, tmp_path):
    output = Command(example, tmp_path, program=(), env=preloading).finish()
    assert float(re.search(r"^([\d.]+)% with ", output, re.MULTILINE)[1]) > 75
