"""The time and memory of a benchmark's part over all of its processes, and a cache of its rows."""

import json
import threading
import time
from contextlib import suppress

import psutil


def timed(part):
    """Return a part's rows, with its wall and CPU seconds, and its largest process's megabytes."""
    children, peak, done = {}, [0], threading.Event()

    def watch():
        # Ray's workers are gone by the end, so they are read while they run.
        while not done.wait(0.5):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    times = child.cpu_times()
                    children[child.pid] = times.user + times.system
                    peak[0] = max(peak[0], child.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    rows = part()
    done.set()
    spent = {
        "cpu": time.process_time() - cpu_start + sum(children.values()),
        "wall": time.perf_counter() - wall_start,
        "worker_mb": peak[0] >> 20,
    }
    return [row | spent for row in rows]


def cached(file, compute):
    """Return the rows in a file, after computing them if there is none."""
    if not file.exists():
        file.write_text(json.dumps(compute(), indent=2))
    return json.loads(file.read_text())
