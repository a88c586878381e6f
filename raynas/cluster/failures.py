"""Telling a lost worker, whose work can be done again, from a fault in the work itself."""

from typing import Any

import ray
from ray.exceptions import RayError, RaySystemError, RayTaskError

from raynas.errors import RaynasError


class Regroup(Exception):
    """The actors must be started anew, from the last checkpoint."""


class Lost(Regroup):
    """A process, a node or an object is gone."""


def fetch(reference: Any) -> Any:
    """Return `ray.get`'s result, and raise a worker's failure as `Lost` or as one short error."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RaynasError):
            raise cause from None
        if isinstance(cause, RaySystemError) and isinstance(cause.client_exc, ImportError):
            raise RaynasError(
                f"a worker lacks code that it was sent: {cause.client_exc}"
            ) from error
        if isinstance(cause, ConnectionError | RayError):  # it lost a peer, or its weights
            raise Lost(_last_line(cause)) from error
        raise RaynasError(f"a worker failed with {cause!r}") from error
    except RayError as error:
        if getattr(error, "actor_init_failed", False):
            raise RaynasError(f"a worker cannot start: {_last_line(error)}") from error
        raise Lost(_last_line(error)) from error


def fetch_all(references: list[Any]) -> list[Any]:
    """Return all results, but raise at the first failure, since other ranks may wait for ever."""
    waiting = references
    while waiting:
        [done], waiting = ray.wait(waiting)
        fetch(done)
    return fetch(references)


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()
