"""Reading an architecture from any of the forms in which people write one down."""

import json
import re
import reprlib

from raynas.errors import RaynasError
from raynas.space.genotypes import Genotype
from raynas.space.space import Architecture, Space


def is_notation(text: str) -> bool:
    """Return whether the text spells out an architecture, as opposed to naming a file."""
    return bool(re.match(r"\s*([{|]|\d+\s*$)", text)) or "Genotype(" in text


def parse_architecture(text: str, space: Space) -> Architecture:
    """Return the architecture that the text describes.

    The text is JSON, a DARTS genotype, NAS-Bench-201's `|op~0|+|op~0|op~1|`, or a digit for each
    choice.
    """
    text = text.strip()
    if text.startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RaynasError(f"the architecture is not valid JSON: {error}") from None
    if "Genotype(" in text:
        return Genotype.parse(text).architecture()
    if text.startswith("|"):
        return {
            f"cell.{source}->{target}": option
            for target, node in enumerate(text.split("+"), 1)
            for option, source in re.findall(r"([^|~]+)~(\d+)", node)
        }
    path = tuple(map(int, text)) if text.isdecimal() else ()
    if len(path) == len(space.choices) and (space.sizes > path).all():
        return space.architecture(path)
    raise RaynasError(
        f"{reprlib.repr(text)} is not an architecture of this space; give JSON that maps each "
        'choice to its option, as in {"layer1": "k3e3", ...}, or a genotype'
    )
