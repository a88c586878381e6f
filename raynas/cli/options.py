"""Options that several commands share."""

from datetime import datetime
from typing import Annotated, Any

from typer import Argument, Option

from raynas.errors import RaynasError

LAYOUTS = (
    "tongji, polyu2, polyu-ms, polyu-3d, halves, or a pattern such as "
    "{identity}_{session}_{sample}.bmp. A CSV manifest needs none."
)
SPACES = (
    "nasbench-macro, nasbench201, darts, shufflenetv2, shufflenetv2+, mobilenetv2, mobilenetv2+, "
    "unet, convnet, a pretrained model as timm:NAME, or file.py:function."
)

RunFolder = Annotated[str, Argument(help="The run's folder.")]
Address = Annotated[
    str | None, Option(help="A Ray cluster, or 'auto'. Default: a private Ray on this machine.")
]
MovedData = Annotated[str | None, Option(help="The run's images, if they have moved.")]
SameSpace = Annotated[
    str | None, Option(help="The run's space as file.py:function, if it cannot be found.")
]


def new_folder() -> str:
    return datetime.now().strftime("runs/%Y%m%d-%H%M%S")


def pairs(option: str, assignments: list[str] | None) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise RaynasError(f"{option} takes NAME=VALUE, not {assignment!r}")
        if pairs.setdefault(name, value) != value:
            raise RaynasError(f"{option} gives {name} twice, as {pairs[name]} and {value}")
    return pairs
