"""Running the command line as a user would, and finding what it started."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from uuid import uuid4

import psutil
from toys import SMALL

SMALL_OPTIONS = [
    f"--set={section}.{name}={value}"
    for section, values in SMALL.items()
    if isinstance(values, dict)
    for name, value in values.items()
]


class Command(subprocess.Popen):
    """`raynas ARGUMENTS` in a process group of its own, as a terminal would start it."""

    def __init__(self, *arguments, env=None, program=("-m", "raynas"), **options):
        self.mark = uuid4().hex
        super().__init__(
            [sys.executable, *program, *map(str, arguments)],
            env={**os.environ, **(env or {}), "RAYNAS_TEST_MARK": self.mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell has its background jobs ignore Ctrl-C, which the command would inherit.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

    def finish(self, status=0, tracebacks=False, seconds=240):
        try:
            output, _ = self.communicate(timeout=seconds)
        finally:
            self.kill()
        assert self.returncode == status, output
        # A Ray worker may be told to exit in the middle of a destructor, and then says so.
        own = re.sub(r"pid=.*Exception ignored in.*\n.*Traceback", "", output)
        assert tracebacks or "Traceback" not in own, output
        return output

    def descendants(self):
        """Every live process that inherited this one's environment, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("RAYNAS_TEST_MARK") == self.mark:
                    found.append(process)
        return found


def wait_until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
