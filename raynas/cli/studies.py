"""The commands of the palmprint study."""

from typing import Annotated

from typer import Option

from raynas.cli.options import LAYOUTS, Address, pairs
from raynas.cli.output import resumable, show_study


def evaluate(
    *,
    data: Annotated[list[str], Option(help="A database's folder or CSV manifest. Repeatable.")],
    model: Annotated[
        list[str],
        Option(
            help="compcode, ordinal, rloc, lldp, palmnet; a network that `raynas zoo` lists, also "
            "as NAME=weights.safetensors; or a search's folder. Repeatable."
        ),
    ],
    out: Annotated[str, Option(help="The study's folder, whose rows are kept.")] = "runs/study",
    layout: Annotated[
        list[str] | None, Option(help=f"{LAYOUTS} Once, or once for each --data.")
    ] = None,
    protocol: Annotated[
        list[str] | None, Option(help="separate (the default) or mixed. Repeatable.")
    ] = None,
    recipe: Annotated[str, Option(help="How networks are trained: default or paper.")] = "default",
    pretrained: Annotated[bool, Option(help="Use the model hub's weights, where any.")] = True,
    epochs: Annotated[int | None, Option(help="Of each network. Default: 40.")] = None,
    seed: Annotated[int, Option(help="Decides the initial weights and the batches.")] = 0,
    address: Address = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="Such as size=64 or templates=10. Repeatable.")
    ] = None,
) -> None:
    """Compare models on two-session databases, by identification rate and EER."""
    with resumable(out):
        from raynas import evaluation
        from raynas.request.settings import as_arguments
        from raynas.study.settings import SETTABLE

        settings = as_arguments(
            {"recipe": recipe, "pretrained": pretrained, "seed": seed},
            {} if epochs is None else {"training.epochs": epochs},
            pairs("--set", assignments),
            known=SETTABLE,
        )
        settings = {f"data.{k}": v for k, v in settings.pop("data", {}).items()} | settings
        protocols = protocol or "separate"
        results = evaluation.evaluate(
            data, model, out=out, layout=layout, protocols=protocols, address=address, **settings
        )
    show_study(results, out)


def zoo() -> None:
    """List the published networks that `raynas evaluate` can train."""
    from raynas.zoo import MODELS

    for name, model in MODELS.items():
        notes = [
            model.hub and "pretrained",
            model.approximate and f"approximate: {model.approximate}",
        ]
        print(f"{name:<20} {'; '.join(filter(None, notes))}".rstrip())
