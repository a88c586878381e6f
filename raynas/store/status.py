"""What a run is doing, as its folder tells it."""

import os
import time

from raynas.store.lease import EXPIRY_SECONDS, has_ended, latest_lease
from raynas.store.run import Run


def run_status(location: str | os.PathLike[str]) -> dict[str, str]:
    run = Run.open(location)
    epoch, lease = latest_lease(run.folder)
    silence = time.time() - lease.get("renewed", 0)
    if run.manifest.statistics:
        state = "finished"
    elif has_ended(lease):
        state = "stopped; continue it with `raynas resume`"
    elif silence > EXPIRY_SECONDS:
        state = f"no sign of its driver for {silence:.0f} s; continue it with `raynas resume`"
    else:
        state = f"running as process {lease['pid']} on {lease['host']}"
    reported = {name: str(value) for name, value in lease.get("status", {}).items()}
    return {
        "state": state,
        **reported,
        "checkpoint": f"step {run.manifest.step}",
        "drivers": str(epoch),
    }
