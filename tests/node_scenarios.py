"""What tests/test_nodes.py runs: python node_scenarios.py SCENARIO FOLDER"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ray
from chaos import HEALTH, NODES, Search
from processes import wait_until
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)
from ray.autoscaler._private.util import prepare_config, validate_config

import raynas
from raynas.cluster.local import local_cluster
from raynas.cluster.pool import Pool
from raynas.store.status import run_status


def faults(folder):
    """Two schedules of benchmarks/chaos.py's kind, which between them lose everything once."""
    schedules = [
        {"warm-up": "trainer", "labels 2": "evaluator", "search": "discriminator"},
        {"labels 1": "frozen node", "training 2": "driver"},
    ]
    with local_cluster(NODES, _system_config=HEALTH) as cluster:
        expected, _ = Search(cluster, folder / "calm").finish({})
        assert len(expected) == len(set(expected)) == 120
        for number, schedule in enumerate(schedules):
            search = Search(cluster, folder / str(number))
            assert search.finish(schedule)[0] == expected
            assert search.struck == list(schedule.values())


def range_of_trainers(folder):
    changes = {"cluster.min_trainers": 1, "cluster.evaluators": 0, "cluster.min_evaluators": 0}
    with local_cluster(0, _system_config=HEALTH) as cluster:
        search = Search(
            cluster, folder / "run", changes | {"training.epochs": 15, "method": "spos"}
        )

        def trains_with(count):
            step = search.saved()[0]
            wait_until(lambda: search.log().rpartition("Trainers: ")[2].startswith(f"{count},"))
            wait_until(lambda: search.saved()[0] > step)

        try:
            wait_until(lambda: "Waiting for 1 of 1 trainers, each with 1 CPU" in search.log())
            wait_until(lambda: "waiting for" in run_status(search.folder).get("stage", ""))
            first = cluster.add_node()
            trains_with(1)
            cluster.add_node()
            trains_with(2)
            search.remove(first)
            trains_with(1)
            assert len(search.finish({})[0]) == 60
        finally:
            search.driver.kill()
    status = run_status(search.folder)
    assert (status["state"], status["checkpoint"]) == ("finished", "step 285")


def autoscaler(folder):
    """Ray's real autoscaler, with the provider that starts its nodes on this machine."""

    class Sleeper:
        def ready(self):
            pass

        def run(self, work, paths):
            time.sleep(0.02 * len(paths))
            return [ray.get_runtime_context().get_node_id()] * len(paths)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    switches = [
        "use_node_id_as_ip",
        "disable_node_updaters",
        "disable_launch_config_check",
        "launch_multiple",
    ]
    commands = [
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ]
    worker = {"CPU": 1, "object_store_memory": 80 * 2**20}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.05,
        "upscaling_speed": 10,
        "provider": {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
            **dict.fromkeys(switches, True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{f"{kind}_commands": [] for kind in commands},
    }
    validate_config(prepare_config(config))  # or the autoscaler would exit unnoticed
    (folder / "autoscaler.json").write_text(json.dumps(config))
    os.environ.update(
        RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1"
    )
    head = {
        "autoscaling_config": str(folder / "autoscaler.json"),
        "gcs_server_port": port,
        "env_vars": dict.fromkeys(
            ["RAY_OVERRIDE_NODE_ID_FOR_TESTING", "RAY_CLOUD_INSTANCE_ID"], FAKE_HEAD_NODE_ID
        ),
    }

    def workers():
        return sum(node["Alive"] for node in ray.nodes()) - 1

    with local_cluster(0, **head) as cluster, raynas.connect(cluster.address):
        pool = Pool([], ray.remote(Sleeper).options(num_cpus=1).remote, 0, lambda: 2, 0)
        assert workers() == 0
        used = set()
        pool.submit(work := SimpleNamespace(is_long=False), [(i,) for i in range(5000)])
        wait_until(lambda: used.update(pool.collect(work).values()) or len(used) == 2)
        assert workers() == 2
        pool.release_idle()
        wait_until(lambda: workers() == 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print(sys.argv[1], "passed")
