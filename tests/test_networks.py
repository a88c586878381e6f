"""The published networks within the ImageNet spaces, by their parameters and MACs at 224x224."""

from functools import cache

import pytest
import torch
from toys import counted_cost, draw

from raynas.inputs.spaces import build_supernet
from raynas.networks.blocks import strides_for

SPOS = "0 0 3 1 1 1 0 0 2 0 2 1 1 0 2 0 2 1 3 2"
LARGE = "0 0 3 1 1 1 0 0 6 4 6 5 5 4 6 4 6 5 7 6"  # the same, excited from the ninth layer on
PUBLISHED = [
    ("shufflenetv2", "2 1 0 1 2 0 2 0 2 0 2 3 0 0 0 0 3 2 3 3", 3_558_464, 322_918_720),
    ("shufflenetv2", SPOS, 3_345_088, 318_729_024),
    ("shufflenetv2", "0 " * 20, 3_154_880, 295_842_496),
    ("shufflenetv2", "3 " * 20, 3_870_816, 358_825_920),
    ("shufflenetv2+", LARGE, 6_768_220, 360_050_704),
    (
        "mobilenetv2",
        "k5e3 k3e3 id id k7e3 k3e3 k5e3 k5e3 k7e6 k5e3 k5e3 k5e3 k5e6 k5e3 k5e3 k5e3 "
        "k7e6 k7e6 k7e3 k7e3 k7e6",
        4_080_512,
        320_427_584,
    ),
    ("mobilenetv2", "id " * 21, 1_789_048, 50_878_976),
    ("mobilenetv2", "k7e6 " * 21, 5_135_080, 693_483_008),
    (
        "mobilenetv2+",
        "k5e3s k3e3 id k3e3s k5e3 k7e3 k3e6s k5e6s k5e3s k7e3s k7e6 k5e3 k5e3s k3e3s k3e6 k7e3s "
        "k7e3s k7e6s k5e3 k3e6s k7e6s",
        6_503_082,
        369_983_648,
    ),
    (
        "mobilenetv2+",
        "k7e3 id id k3e3s k5e3s id k3e3s k3e3s k7e3s k5e6s k5e3s id k5e3s k5e3 k3e6 k7e3 "
        "k5e3s k3e3 k7e3s k5e3 k7e6s",
        4_740_746,
        284_284_064,
    ),
    ("mobilenetv2+", "k7e6s " * 21, 9_120_496, 697_455_104),
    (
        "mobilenetv2 wide",
        "k5e3 id id id k7e3 id id k3e3 k7e6 id id k5e3 k5e6 id k3e3 k5e3 k7e6 k7e6 k7e6 k5e6 k7e6",
        7_119_848,
        465_260_160,
    ),
    ("mobilenetv2 wide", "k3e3 " * 21, 5_151_552, 460_908_960),
]
SIZES = {
    "shufflenetv2": 4**20,
    "shufflenetv2+": 8**20,
    "mobilenetv2": 7**21,
    "mobilenetv2+": 13**21,
}


@cache
def imagenet_space(name):
    name, *widths = name.split()
    return build_supernet(
        name, dict.fromkeys(["widths"] * len(widths), "wide"), (3, 224, 224), 1000, 0
    ).space


@pytest.mark.parametrize(("name", "layers", "params", "macs"), PUBLISHED)
def test_a_published_network_has_its_counts(name, layers, params, macs):
    space = imagenet_space(name)
    path = tuple(
        int(word) if word.isdigit() else choice.options.index(word.replace("id", "identity"))
        for word, choice in zip(layers.split(), space.choices, strict=True)
    )
    assert space.cost(path) == {"macs": macs, "params": params}
    assert space.size == SIZES[name.split()[0]]


@pytest.mark.parametrize("name", SIZES)
def test_it_adapts_to_small_odd_images(name):
    supernet = build_supernet(name, {"multiplier": "0.25"}, (1, 9, 21), 5, 0)
    [path] = draw(supernet.space, 1)
    module = supernet.extract(path).eval()
    assert counted_cost(module, torch.rand(1, 1, 9, 21)) == supernet.space.cost(path)


@pytest.mark.parametrize(
    ("side", "strides"),
    [(224, [2, 2, 1, 2]), (32, [2, 2, 1, 2]), (28, [1, 2, 1, 2]), (8, [1, 1, 1, 2]), (3, [1] * 4)],
)
def test_small_images_lose_the_first_strides(side, strides):
    assert strides_for((side, 300), [2, 2, 1, 2]) == strides
