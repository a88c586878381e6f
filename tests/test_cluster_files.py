"""The files in clusters/, checked offline."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from processes import Command, wait_until
from ray.autoscaler._private.util import fillout_defaults, validate_config

CLUSTERS = Path(__file__).parents[1] / "clusters"
# A folder with KubeRay's CRDs, from ray-operator/config/crd/bases in ray-project/kuberay.
KUBERAY = Path(os.environ.get("KUBERAY_SCHEMAS", "missing"))


def closed(schema):
    """Kubernetes drops a misspelt field; this makes it an error."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for child in [*schema.get("properties", {}).values(), schema.get("items")]:
        if child:
            closed(child)
    return schema


@pytest.mark.skipif(not KUBERAY.is_dir(), reason="needs KUBERAY_SCHEMAS")
@pytest.mark.parametrize("kind", ["raycluster", "rayjob"])
def test_kuberay_files_fit_their_schemas(kind):
    definition = yaml.load((KUBERAY / f"ray.io_{kind}s.yaml").read_text(), yaml.CSafeLoader)
    [version] = [v for v in definition["spec"]["versions"] if v["name"] == "v1"]
    validator = jsonschema.Draft7Validator(closed(version["schema"]["openAPIV3Schema"]))
    resource = yaml.safe_load((CLUSTERS / f"{kind}.yaml").read_text())
    validator.validate(resource)
    cluster = resource["spec"].get("rayClusterSpec", resource["spec"])
    assert cluster["authOptions"] == {"mode": "token"}
    cluster["workerGroupSpecs"][0]["maxReplica"] = 1
    assert not validator.is_valid(resource)


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_fit_ray_s_schema_and_override_its_open_defaults(cloud):
    config = fillout_defaults(yaml.safe_load((CLUSTERS / f"{cloud}.yaml").read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in str(config) and "ray-wheels" not in str(config)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_slurm_script_passes_shellcheck():
    subprocess.run(["shellcheck", CLUSTERS / "slurm.sh"], check=True)


@pytest.mark.parametrize(
    ("status", "command"), [(1, "search --data a b --out run"), (0, "resume run")]
)
def test_the_slurm_script_with_stand_ins_for_slurm_and_ray(tmp_path, status, command):
    stand_ins = {
        "scontrol": "printf 'n1\\nn2\\n'",
        "srun": 'echo "srun $RAY_AUTH_MODE $RAY_AUTH_TOKEN $*"; exec sleep 60',
        "python3": "sleep 0.3; echo secret",
        "raynas": f'[ "$1" = status ] && exit {status}; echo "raynas $*"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **slurm}
    arguments = [CLUSTERS / "slurm.sh", "run", "--data", "a b"]
    lines = subprocess.check_output(arguments, env=env, text=True, timeout=30).splitlines()
    head, worker = sorted(line for line in lines if line.startswith("srun token secret"))
    assert "--nodelist=n1" in head and "--head --port=20007" in head
    assert "--nodelist=n2" in worker and "--address=n1:20007" in worker
    assert lines[-1] == f"raynas {command} --address n1:20007"


def test_the_local_script_starts_its_nodes_and_leaves_none():
    script = Command(CLUSTERS / "local.py", "--nodes=2", program=())
    assert "--address 127.0.0.1:" in next(line for line in script.stdout if "raynas search" in line)
    assert [process.name() for process in script.descendants()].count("raylet") == 3
    script.send_signal(signal.SIGINT)
    script.finish()
    wait_until(lambda: not script.descendants(), 10)
