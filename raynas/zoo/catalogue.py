"""The networks of the palmprint study (Jia et al., 2021): its Table 5, and its comparison CNNs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from raynas.errors import RaynasError, suggest
from raynas.networks.shufflenetv2 import shufflenetv2
from raynas.supernet.choice import Choice
from raynas.zoo.block_lists import BLOCKS
from raynas.zoo.cells import CELL_NETWORKS
from raynas.zoo.mobile import mobile_network

_SPOS = "21012020202300003233"  # the released path


@dataclass(frozen=True)
class Model:
    build: Callable[[int], nn.Module]  # from the number of classes; it takes three channels
    side: int = 224  # of the images that it was designed for
    hub: str | None = None  # the Hugging Face repository of its ImageNet weights
    approximate: str | None = None  # why it may not be the study's network
    statistics: tuple[tuple[float, ...], ...] = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _from_timm(name: str, side: int = 224) -> Model:
    def build(classes: int) -> nn.Module:
        import timm

        return timm.create_model(name, num_classes=classes)

    statistics = Model.statistics
    if name.endswith(".tf_in1k"):
        statistics = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    return Model(build, side, f"timm/{name}", statistics=statistics)


def _spos(classes: int) -> nn.Module:
    network = shufflenetv2(3, classes)
    options = iter(_SPOS)
    for name, layer in network.named_children():
        if isinstance(layer, Choice):
            setattr(network, name, layer.options[int(next(options))])
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()  # the published initialisation hardly learns a small database
    return network


MODELS: dict[str, Model] = {
    "nasnet": _from_timm("nasnetalarge.tf_in1k", 331),
    "pnasnet": _from_timm("pnasnet5large.tf_in1k", 331),
    **{name: Model(build) for name, build in CELL_NETWORKS.items()},
    "amoebanet": Model(
        CELL_NETWORKS["amoebanet"],
        approximate="DARTS's transcription of the cell, not its authors'",
    ),
    "enas": Model(
        CELL_NETWORKS["enas"],
        32,
        approximate="the micro cell; the study quotes its error, but draws the macro network",
    ),
    **{name: Model(partial(mobile_network, name)) for name in BLOCKS},
    "fbnet-v1": _from_timm("fbnetc_100.rmsp_in1k"),
    "mnasnet": _from_timm("mnasnet_100.rmsp_in1k"),
    "spos": Model(_spos),
    "resnet18": _from_timm("resnet18.a1_in1k"),
    "resnet50": _from_timm("resnet50.a1_in1k"),
    "mobilenet-v3": _from_timm("mobilenetv3_large_100.ra_in1k"),
    "efficientnet": _from_timm("efficientnet_b0.ra_in1k"),
}


def model_named(name: str) -> Model:
    if name == "smash":
        raise RaynasError("SMASH published no network, only its search; leave it out")
    if name not in MODELS:
        raise RaynasError(f"the zoo has no network {name!r}; {suggest(name, MODELS)}")
    return MODELS[name]
