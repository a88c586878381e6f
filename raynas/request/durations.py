"""Lengths of time, as people write and read them."""

import re
from typing import Any

AIM = 0.97  # the share of a budget that is planned for; the rest is for imports and the report

_PART = r"(\d+\.?\d*|\.\d+) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *"
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def parse_duration(value: Any) -> Any:
    """Return the seconds. Text needs its units, and a number is in seconds already."""
    if not isinstance(value, str):
        return value
    if len(value) > 40 or not re.fullmatch(f" *(?:{_PART})+", value.lower()):
        raise ValueError(f"{value[:40]!r} is not a time such as 90s, 20m or 1h30m")
    return sum(float(x) * _SECONDS[unit[0]] for x, unit in re.findall(_PART, value.lower()))


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
