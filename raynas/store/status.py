"""What a run is doing, as its folder tells it."""

import os
import time

from raynas.store.folder import Folder
from raynas.store.lease import EXPIRY_SECONDS, has_ended, latest_lease
from raynas.store.run import Run


def run_status(location: str | os.PathLike[str]) -> dict[str, str]:
    """Return what `raynas status` shows. A driver that waits for its workers has no run yet."""
    folder = Folder(location)
    epoch, lease = latest_lease(folder)
    silence = time.time() - lease.get("renewed", 0)
    is_live = not has_ended(lease) and silence <= EXPIRY_SECONDS
    manifest = None if is_live and not Run.exists(folder) else Run.open(folder).manifest
    if manifest and manifest.statistics:
        state = "finished"
    elif is_live:
        state = f"running as process {lease['pid']} on {lease['host']}"
    elif has_ended(lease):
        state = "stopped; continue it with `raynas resume`"
    else:
        state = f"no sign of its driver for {silence:.0f} s; continue it with `raynas resume`"
    reported = {name: str(value) for name, value in lease.get("status", {}).items()}
    checkpoint = f"step {manifest.step}" if manifest else "none yet"
    return {"state": state, **reported, "checkpoint": checkpoint, "drivers": str(epoch)}
