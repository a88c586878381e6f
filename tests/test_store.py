import json

import numpy as np
import pytest

from raynas import RaynasError
from raynas.store.folder import Folder
from raynas.store.run import Manifest, Run, put_arrays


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


def test_a_checkpoint_goes_only_once_its_successor_is_committed(run, tmp_path):
    old, new = run.manifest.checkpoint, put_arrays(run.folder, "checkpoints", {})
    assert (tmp_path / old).exists()
    run.commit(checkpoint=new)
    assert (tmp_path / new).exists() and not (tmp_path / old).exists()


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
