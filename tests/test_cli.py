import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
from PIL import Image
from processes import SMALL_OPTIONS, Command, wait_until
from toys import rows_of

import raynas
from raynas.cli import main
from raynas.store.run import Run

TOYS = Path(__file__).with_name("toys.py")
UNEQUAL = """
import raynas
from torch import nn
def network(channels, classes):
    return raynas.Choice(same=nn.Identity(), half=nn.AvgPool2d(2))
"""
WITHOUT_RAYNAS = """
import json, sys
sys.modules["raynas"] = None
import torch
from sklearn.datasets import load_digits
about = {"raynas.json": ""}
model = torch.export.load(sys.argv[1], extra_files=about).module()
digits = load_digits()
predictions = model(torch.tensor(digits.images / 16).float()[:, None]).argmax(1)
names = [json.loads(about["raynas.json"])["classes"][i] for i in predictions]
print((digits.target.astype(str) == names).mean())
"""


def small_search(out, *options):
    arguments = ["--data", "digits", "--space", f"{TOYS}:chain", "--out", out]
    return Command("search", *arguments, *SMALL_OPTIONS, *options)


def step_of(run):
    return Run.open(run).manifest.step if (run / "manifests/00000002.json").exists() else 0


def test_ctrl_c_then_kill_9_then_resume_equals_the_unbroken_run(finished, tmp_path):
    first = small_search(tmp_path, "--set=checkpoint_seconds=0.01")
    wait_until(lambda: step_of(tmp_path) > 0)
    assert len(first.descendants()) > 3
    os.killpg(first.pid, signal.SIGINT)
    assert f"raynas resume {tmp_path}" in first.finish(130)
    wait_until(lambda: not first.descendants(), 3)

    second = Command("resume", tmp_path)
    wait_until(lambda: step_of(tmp_path) >= 88)
    second.kill()
    second.finish(-signal.SIGKILL)
    wait_until(lambda: all("Agent" in process.name() for process in second.descendants()), 30)
    for agent in second.descendants():  # Ray's own, which would idle for a minute
        agent.kill()
    assert Run.open(tmp_path).manifest.statistics is None

    output = Command("resume", tmp_path).finish()
    resumed = raynas.load(tmp_path)
    assert rows_of(resumed) == rows_of(finished)
    np.testing.assert_equal(*(r.run.arrays(r.run.manifest.checkpoint) for r in (resumed, finished)))
    assert "152/152" in output and "72/72" in output
    assert f"{finished.best.accuracy:.1%}" in output


def test_a_space_that_only_the_driver_can_import_runs_on_a_joined_cluster(cluster, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/private.py").write_text(TOYS.read_text())
    space, address = f"{tmp_path}/mine/private.py:Viewing", ray.get_runtime_context().gcs_address
    small_search(tmp_path / "run", "--space", space, "--address", address).finish()
    assert "network-0.pt2" in Command("export", tmp_path / "run").finish()
    assert raynas.load(tmp_path / "run").test_accuracy > 0.8


def test_an_export_runs_without_raynas(finished, tmp_path):
    file = tmp_path / "best.pt2"
    Command("export", finished.run.folder.location, "--out", file).finish()
    assert float(Command(file, program=("-c", WITHOUT_RAYNAS)).finish().split()[-1]) > 0.8


def test_help_does_not_import_torch():
    script = "import sys, raynas.cli; sys.exit('torch' in sys.modules or 'ray' in sys.modules)"
    Command(program=("-c", script)).finish()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --data nowhere --out new", "nowhere does not exist"),
        ("search --data photos --out new", "cannot read the image b/2.jpg"),
        ("search --data digits --out new --set training.epocs=3", "did you mean 'epochs'"),
        ("search --data digits --out new --limit macs", "--limit takes NAME=VALUE"),
        (
            "search --data digits --out new --space nasbench-macro --limit macs=1k",
            "457,216 to 6,578,944 macs",
        ),
        ("search --data digits --out new --space unequal.py:network", "must give one shape"),
        ("search --data digits --out photos", "photos is not empty"),
        ("search --data digits --out unequal.py", "is a file"),
        ("search --data digits --out RUN", "holds another run"),
        ("search missing.yaml --out new", "missing.yaml: No such file"),
        ("resume photos", "no run in photos"),
        ("resume RUN --set seed=1", "only cluster settings"),
        ("search --from RUN --out new --epochs 3", "training cannot change"),
        ("search --from RUN --out new --set out=x", "no setting 'out'"),
        ("retrain RUN --architecture unequal.py", "is not an architecture"),
        ("retrain RUN --set limits.macs=1M", "limits cannot change"),
        ("latency --out t.json --shape 64x64", "--shape takes"),
        (
            "search --data digits --out new --set latency.table=unequal.py",
            "cannot read the latency",
        ),
        ("export RUN --network 99", "no network 99"),
        ("export RUN --out unequal.py", "exists"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    finished, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "unequal", raising=False)
    Path("unequal.py").write_text(UNEQUAL)
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"photos/{name}/1.png")
    Path("photos/b/2.jpg").write_text("<html>404</html>")
    run = Path(finished.run.folder.location)

    def contents():
        paths = [p for root in (tmp_path, run) for p in root.rglob("*") if "pycache" not in str(p)]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = contents()
    monkeypatch.setattr(sys, "argv", ["raynas", *arguments.replace("RUN", str(run)).split()])
    with pytest.raises(SystemExit, match=f"^raynas: [^\n]*{message}[^\n]*$"):
        main()
    assert contents() == before
