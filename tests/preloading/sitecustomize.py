"""Has `server.py` run a Ray worker in this process's place. Python imports this as it starts."""

import json
import os
import socket
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[1:2]):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(os.environ["PRELOADING_SOCKET"])
        request = json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd()])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        server.recv(1)  # until the worker ends
    os._exit(0)
