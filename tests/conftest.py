import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.flop_counter import FlopCounterMode
from toys import SMALL, chain

import raynas
from raynas.cluster.start import connect
from raynas.data.dataset import load_dataset
from raynas.data.sources import DataSettings
from raynas.engine.device import seeded_torch
from raynas.zoo.backbones import Backbone


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """Keeps Ray's token and files out of the user's own, and any Ray on loopback."""
    home = Path(tempfile.mkdtemp(prefix="ry", dir="/tmp"))  # socket paths must be short
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud who it is
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name in ("HOME", "RAY_TMPDIR"):
            patch.setenv(name, str(home))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        torch.set_num_threads(1)
        yield
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    return load_dataset(DataSettings(source="digits"), seed=0)


@pytest.fixture
def steady_latency(monkeypatch):
    """A network's latency follows its FLOPs, whatever else the machine is doing."""

    def milliseconds(run):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            run()
        return 0.1 + counter.get_total_flops() / 1e6

    monkeypatch.setattr(
        "raynas.engine.latency.time_passes", lambda runs, _: np.array([*map(milliseconds, runs)])
    )


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Two tiny models of timm's with random weights, in place of those on the model hub."""
    import timm

    folder = tmp_path_factory.getbasetemp()

    def download(repository, way_out):
        if not (file := folder / f"{Path(repository).name}.safetensors").exists():
            with seeded_torch(0, "hub"):
                safetensors.torch.save_file(timm.create_model(file.stem).state_dict(), file)
        return file

    models = (
        Backbone("test_efficientnet.r160_in1k", 100e6, 1e5),
        Backbone("test_resnet.r160_in1k", 190e6, 4e5),
    )
    monkeypatch.setattr("raynas.zoo.timm_models.download", download)
    monkeypatch.setattr("raynas.inputs.candidates.BACKBONES", models[1:])
    monkeypatch.setattr("raynas.inputs.candidates.SMALLEST", models[0])
    monkeypatch.setattr("raynas.inputs.candidates._SIDES", (16, 24, 32))
    return models


@pytest.fixture(scope="session")
def preloading(private_home):
    """The environment in which a Ray gets its workers from `preloading/server.py`."""
    folder, address = Path(__file__).parent / "preloading", str(Path.home() / "preloading")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-P", folder / "server.py", str(listener.fileno())]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            # Threads do not survive a fork, and would spin while other tests have the cores.
            env=os.environ | {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"},
        ) as server:
            path = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
            yield {"PRELOADING_SOCKET": address, "PYTHONPATH": path}
            server.terminate()  # forked loaders may hold its input open


@pytest.fixture(scope="session")
def cluster(preloading):
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, preloading):
            stack.enter_context(connect(num_cpus=4, num_gpus=0))
        yield


@pytest.fixture(scope="session")
def finished(cluster, tmp_path_factory):
    """One unbroken run, for other runs to be compared with."""
    return raynas.search(chain, "digits", out=tmp_path_factory.mktemp("run"), **SMALL)
