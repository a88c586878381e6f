"""Every Python process that a test starts runs this first, since this folder is on its path."""

import gc
import json
import os
import socket
import sys

gc.set_threshold(100_000)  # as the command line does, for fewer collections during imports

address = os.environ.get("PRELOADING_SOCKET")
if address and any(argument.endswith("default_worker.py") for argument in sys.orig_argv[1:2]):
    # `preloading.py` runs this Ray worker in this process's place.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd()])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        server.recv(1)  # until the worker ends
    os._exit(0)
