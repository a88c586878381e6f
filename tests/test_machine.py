"""Memory limits, from the files that the kernel shows in each kind of control group."""

from types import SimpleNamespace

import pytest
import torch

from raynas import machine
from raynas.machine import free_bytes

GB = 10**9
V1_UNLIMITED = 9223372036854771712


def v1(group, limit, used=0):
    stat = f"rss 0\ntotal_cache {3 * GB}\ntotal_rss {used // 2}\ntotal_shmem {used // 2}\n"
    return {f"memory/{group}/memory.limit_in_bytes": limit, f"memory/{group}/memory.stat": stat}


def v2(group, limit, used=0):
    stat = f"anon {used // 2}\nfile {3 * GB}\nshmem {used // 2}\n"
    return {f"{group}/memory.max": limit, f"{group}/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        pytest.param(None, {}, 512, 8, id="no control groups"),
        pytest.param("0::/user.slice", v2("user.slice", "max"), 512, 8, id="no limit"),
        pytest.param("4:memory:/\n0::/", v1(".", V1_UNLIMITED), 512, 8, id="no limit, v1"),
        pytest.param("0::/", v2(".", 8 * GB, 2 * GB), 8, 3, id="pod"),
        pytest.param("0::/", v2(".", 8 * GB, 10 * GB), 8, 0, id="full pod"),
        pytest.param(
            "5:cpu:/x\n4:memory:/docker/a", v1(".", 8 * GB, 2 * GB), 8, 3, id="Docker, v1"
        ),
        pytest.param(
            "0::/job/step/task",
            v2("job", 6 * GB, 2 * GB) | v2("job/step", 8 * GB) | v2("job/step/task", "max"),
            6,
            2,
            id="Slurm",
        ),
    ],
)
def test_memory_is_that_of_the_tightest_limit(
    tmp_path, monkeypatch, membership, files, total, free
):
    """A process has 2 threads, of 4 cores in its group and 64 on the machine."""
    for name, text in (files | ({"own": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    host = SimpleNamespace(total=512 * GB, available=256 * GB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)

    assert machine.total_memory() == total * GB
    assert free_bytes(torch.device("cpu")) == free * GB
