"""A user's functions by import path, which is how a run remembers them."""

import importlib
import inspect
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from raynas.errors import RaynasError


def import_path(thing: object) -> str | None:
    """Return what another process can import it by. A script has none: importing would run it."""
    if isinstance(thing, str):
        file, _, name = thing.rpartition(":")
        return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else thing
    module = inspect.getmodule(thing)
    name = getattr(thing, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    return f"{module.__name__ if module.__package__ else module.__file__}:{name}"


def imported(path: str, what: str) -> Any:
    home, _, name = path.rpartition(":")
    file = Path(home) if home.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(file.stem if file else home)
        if file and not file.samefile(module.__file__ or ""):
            raise ImportError(f"{file.stem!r} is also the name of {module.__file__}; rename it")
        return reduce(getattr, name.split("."), module)
    except RaynasError:
        raise
    except Exception as error:
        raise RaynasError(f"cannot import the {what} {path}: {error}") from error
    finally:
        sys.path.remove(folder)
