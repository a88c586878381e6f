"""Several real Ray nodes on loopback. Each test runs in a process of its own, as a Ray head."""

import os
from pathlib import Path

import pytest
from processes import Command

SCENARIOS = Path(__file__).with_name("node_scenarios.py")


@pytest.mark.parametrize("scenario", ["faults", "range_of_trainers", "autoscaler"])
def test_on_several_nodes(scenario, tmp_path):
    benchmarks = f"{SCENARIOS.parents[1]}/benchmarks{os.pathsep}{os.environ['PYTHONPATH']}"
    command = Command(SCENARIOS, scenario, tmp_path, program=(), env={"PYTHONPATH": benchmarks})
    assert f"{scenario} passed" in command.finish(tracebacks=True, seconds=400)
