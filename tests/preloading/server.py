"""Forks the tests' Ray workers from a process that has imported torch already.

Most tests start two actors, which would take longer to import torch than to do their work. Tests
that look for processes, or lose nodes, have ordinary workers.
The argument is a listening socket.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading

import networkx  # noqa: F401
import numpy as np
import pyarrow.parquet  # noqa: F401
import scipy.stats  # noqa: F401
import torch
import torch.utils.flop_counter
import torchvision  # noqa: F401


def become_worker(client):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, *_ = socket.recv_fds(client, 2**20, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.argv, environment, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    np.random.seed()
    torch.seed()
    # Ray ends a worker that has not yet registered by killing the process that it started.
    threading.Thread(target=lambda: (client.recv(1), os._exit(1)), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def serve(listener):
    """Return a client in each forked process. The server exits when its input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            return client
        client.close()
    os._exit(0)


if __name__ == "__main__":
    become_worker(serve(socket.socket(fileno=int(sys.argv[1]))))
