"""The error that raynas raises when the cause is in the user's hands."""

from collections.abc import Iterable
from difflib import get_close_matches


class RaynasError(Exception):
    """Bad input or an unusable resource. The message names the cause and the way out."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, or all."""
    known = list(known)
    if nearest := get_close_matches(str(name).lower(), known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's text, or its name if it has none."""
    return (str(error).strip() or repr(error)).splitlines()[0]
