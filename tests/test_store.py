import json

import numpy as np
import pytest
from processes import Command, wait_until

from raynas import RaynasError
from raynas.store import lease
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import Manifest, Run, put_arrays
from raynas.store.status import run_status

HOLD = """
import sys, time
from raynas.store.folder import Folder
from raynas.store.lease import Lease
with Lease(Folder(sys.argv[1]), {}):
    time.sleep(60)
"""


@pytest.fixture
def run(tmp_path):
    folder = Folder(tmp_path)
    first, second = (put_arrays(folder, "checkpoints", {}) for _ in "ab")
    manifest = Manifest(
        settings={},
        shape=(1, 1, 1),
        classes=[],
        data_fingerprint="",
        space_fingerprint="",
        splits=first,
        checkpoint=second,
    )
    return Run.create(folder, manifest)


def test_arrays_of_any_layout_come_back_equal(run):
    arrays = {"strided": np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1), "scalar": np.array(3)}
    loaded = run.arrays(put_arrays(run.folder, "checkpoints", arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_a_torn_manifest_commits_nothing_and_blocks_nothing(run, tmp_path):
    run.commit(step=5)
    (tmp_path / "manifests/00000003.json").write_text('{"format": 1, "st')
    reopened = Run.open(tmp_path)
    assert reopened.manifest.step == 5
    reopened.commit(step=6)
    assert Run.open(f"file://{tmp_path}").manifest.step == 6


def test_a_checkpoint_goes_only_once_two_successors_are_committed(run, tmp_path):
    old, new = run.manifest.checkpoint, put_arrays(run.folder, "checkpoints", {})
    assert (tmp_path / old).exists()
    run.commit(checkpoint=new)
    assert (tmp_path / new).exists() and (tmp_path / old).exists()
    run.commit(checkpoint=put_arrays(run.folder, "checkpoints", {}))
    assert (tmp_path / new).exists() and not (tmp_path / old).exists()


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)


def test_a_live_lease_keeps_others_out_and_tells_the_status(run, tmp_path, quick_leases):
    with Lease(run.folder, {"stage": "search"}):
        with pytest.raises(RaynasError, match="being written by process"), Lease(run.folder, {}):
            pass
        status = run_status(tmp_path)
        assert (status["state"].split()[0], status["stage"]) == ("running", "search")
    assert run_status(tmp_path)["state"].startswith("stopped")
    with Lease(run.folder, {}):
        assert run_status(tmp_path)["drivers"] == "2"


def test_a_lease_that_is_not_renewed_expires(run, quick_leases):
    run.folder.create("leases/00000007.json", b'{"token": "ab", "host": "elsewhere"}')
    with Lease(run.folder, {}):
        assert lease.latest_lease(run.folder)[0] == 8


def test_a_dead_holder_is_known_at_once_and_leaves_no_file(run, tmp_path, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    holder = Command(tmp_path, program=("-c", HOLD), env={"TMPDIR": str(scratch)})
    wait_until(lambda: run.folder.list("leases"))
    assert not lease.has_ended(lease.latest_lease(run.folder)[1])
    holder.kill()
    holder.finish(-9)
    assert lease.has_ended(lease.latest_lease(run.folder)[1])
    assert not list(scratch.iterdir())


def test_a_start_whose_first_manifest_is_torn_can_be_made_again(run, tmp_path):
    (tmp_path / "manifests/00000001.json").write_text('{"form')
    (tmp_path / "Thumbs.db").touch()
    Run.check_vacant(tmp_path)
    Run.create(run.folder, run.manifest)
    assert Run.open(tmp_path).manifest == run.manifest


def test_a_second_writer_cannot_commit(run, tmp_path):
    rival = Run.open(tmp_path)
    run.commit(step=1)
    for _ in range(2):
        with pytest.raises(RaynasError, match="another process"):
            rival.commit(step=2)
    assert Run.open(tmp_path).manifest.step == 1


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "upgrade"), ({"checkpoint": "../../x"}, "damaged")]
)
def test_a_manifest_that_cannot_be_trusted_is_refused(run, tmp_path, change, message):
    file = tmp_path / "manifests/00000001.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(RaynasError, match=message):
        Run.open(tmp_path)
