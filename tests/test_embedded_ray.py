"""With no address, a search listens on loopback only and contacts nothing."""

import ipaddress
import os
import signal
import subprocess
from contextlib import suppress

import psutil
from processes import SMALL_OPTIONS, Command, wait_until

# Loaded by every Python process of the run: it logs and refuses any other destination.
GUARD = """
import os, sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.environ["CONTACTS"], "a") as log:
            print(host, file=log)
        raise OSError("refused by the test")
sys.addaudithook(guard)
"""
# Ray is imported first, as a script may do. Its look-up of the host's address and its dashboard,
# which asks for cloud metadata, are mocks that fail.
DRIVER = """
from unittest import mock
import ray
from raynas.cli import main
for name in ("node_ip_address_from_perspective", "start_api_server"):
    mock.patch(f"ray._private.services.{name}", side_effect=AssertionError(name)).start()
main()
"""


def test_a_search_with_two_trainers_stays_on_loopback(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    contacts = tmp_path / "contacts"
    env = {
        "HOME": str(tmp_path),  # without the file that would spare Ray its cloud queries
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}",
        "CONTACTS": str(contacts),
    }
    options = [option.replace("trainers=1", "trainers=2") for option in SMALL_OPTIONS]
    arguments = ["search", "--data", "digits", "--space", "toys:chain", "--out", tmp_path / "run"]
    command = Command(*arguments, *options, env=env, program=("-c", DRIVER))
    listeners, addresses = set(), set()
    while command.poll() is None:
        for process in command.descendants():
            with suppress(psutil.Error):
                for connection in process.net_connections():
                    addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
                    listeners |= {process.name()} if connection.status == "LISTEN" else set()
        with suppress(subprocess.TimeoutExpired):
            command.wait(0.3)
    output = command.finish()
    assert (
        "Trainers: 2" in output and "hostname" not in output
    )  # c10d's warning of a failed look-up
    assert {"raylet", "gcs_server"} < listeners
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not contacts.exists(), contacts.read_text()


def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path):
    command = Command("search", "--data", "digits", "--out", tmp_path)
    wait_until(lambda: len(command.descendants()) > 3)
    os.killpg(command.pid, signal.SIGINT)
    assert "Interrupted" in command.finish(130)
    wait_until(lambda: not command.descendants(), 10)
