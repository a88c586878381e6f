"""A run on a real S3 server, SeaweedFS, which the test starts on loopback."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import boto3
import pytest
from botocore.config import Config
from processes import wait_until
from toys import SMALL, chain, rows_of

import raynas
from raynas.cluster.pool import Pool
from raynas.store.run import Run

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`")


class Server:
    def __init__(self, folder):
        with ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)
            ]
            ports = [s.getsockname()[1] for s in sockets]
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self.endpoint = f"127.0.0.1:{ports[0]}"
        options = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        self._command = [
            "weed",
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={folder}",
            *options,
        ]
        self._command += [
            "-s3.port.iceberg=0",
            "-master.peers=none",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
        ]

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        client = boto3.client(
            "s3", endpoint_url=f"http://{self.endpoint}", config=Config(retries={"max_attempts": 0})
        )

        def serves():
            with suppress(Exception):
                client.create_bucket(Bucket="runs")
            with suppress(Exception):
                return client.put_object(Bucket="runs", Key="probe", Body=b"x")

        wait_until(serves, pause=0.5)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name, value in {
        "ACCESS_KEY_ID": "key",
        "SECRET_ACCESS_KEY": "secret",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = Server(tmp_path)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def test_a_run_on_s3_outlives_an_outage_and_has_one_writer(finished, server, monkeypatch):
    run = f"s3://key:secret@runs/a?endpoint_override={server.endpoint}&scheme=http&region=us-east-1"
    submit = Pool.submit
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "submit", lambda *arguments: (server.stop(), submit(*arguments)))
        with pytest.raises(raynas.RaynasError, match="cannot write to s3://runs/a") as caught:
            raynas.search(chain, "digits", out=run, **SMALL)
    assert "secret" not in str(caught.value)

    server.start()
    stale = Run.open(run)
    resumed = raynas.resume(run, progress=False)
    assert rows_of(resumed) == rows_of(finished)
    assert (
        sum(p.numel() for p in raynas.load(run).best.module().parameters()) == finished.best.params
    )
    with pytest.raises(raynas.RaynasError, match="another process"):
        stale.commit()
