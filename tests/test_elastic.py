"""`raynas.elastic` on published architectures, and on code that it must not be fooled by."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
from families import SmallResNet, UNet, assert_close, awake, check_family, distilbert, sentences
from ray import cloudpickle
from torch import nn
from toys import chain, draw

import raynas
from raynas import RaynasError
from raynas.engine.importance import sort_channels
from raynas.supernet.inputs import Example
from raynas.tasks.classification import Classification

TIMM = ["resnet18", "mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "regnety_002"]
TORCHVISION = ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"]


def images(side=64):
    return torch.rand(2, 3, side, side)


def from_transformers(name, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(name, **sizes)
    return transformers.AutoModelForImageClassification.from_config(config)


VIT = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "image_size": 64}
FAMILIES = {
    **{f"timm {n}": lambda n=n: timm.create_model(n) for n in [*TIMM, "convnext_atto"]},
    **{
        f"torchvision {n}": lambda n=n: torchvision.models.get_model(n)
        for n in [*TORCHVISION, "regnet_y_400mf"]
    },
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=3),
    "torchvision densenet": lambda: torchvision.models.DenseNet(block_config=(3, 4, 3)),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(64, 16, 3, 4, 64, 256),
    "transformers vit": lambda: from_transformers("vit", num_hidden_layers=2, **VIT),
    "transformers convnext": lambda: from_transformers(
        "convnext", hidden_sizes=[32, 48, 64, 96], depths=[1, 1, 2, 1]
    ),
    "u-net": UNet,
}


def names_of(supernet):
    return [choice.name for choice in supernet.space.choices]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_path_of_a_family_is_exact_and_the_smallest_is_under_a_quarter(name):
    model = FAMILIES[name]()
    if name == "torchvision vit":
        nn.init.normal_(model.heads.head.weight)  # it starts at zero
    assert check_family(model, images())[1] < 0.25


def test_distilbert_loses_heads_and_mlp_widths_and_layers():
    supernet, least = check_family(distilbert(), sentences())
    space, layer = supernet.space, "distilbert.transformer.layer.0"
    cut = {f"{layer}.attention.q_lin.width": "16", f"{layer}.ffn.lin1.width": "32"}
    cut["distilbert.transformer.layer.1"] = "skip"
    network = supernet.extract(space.path(space.architecture(space.widest) | cut))
    [kept] = network.distilbert.transformer.layer
    assert type(network) is type(distilbert()) and least < 0.25
    assert (kept.attention.v_lin.weight.shape, kept.ffn.lin2.in_features) == ((16, 64), 32)


def test_the_choices_are_named_by_layer_and_widths_are_multiples_of_eight():
    supernet, _ = check_family(SmallResNet(3), images(32))
    assert {choice.name: " ".join(choice.options) for choice in supernet.space.choices} == {
        "resolution": "12 16 20 24 28 32",
        "conv.width": "8 16 24",
        "blocks.0": "skip keep",
        "blocks.0.conv1.width": "8 16 24 32",
        "blocks.1": "skip keep",
        "blocks.1.conv1.width": "8 16 24 32",
        "last.0.width": "16 24 32 40 48",
    }
    assert supernet.stays_whole == {"head.width": "the model returns them"}


def test_the_model_is_left_alone_and_the_space_survives_pickling():
    model, x = awake(SmallResNet(3), images()), images()
    before = copy.deepcopy(model.state_dict())
    space = cloudpickle.loads(cloudpickle.dumps(raynas.elastic(model, x)))
    assert type(model.conv) is nn.Conv2d and not hasattr(model, "stays_whole")
    for state in (model.state_dict(), space.state_dict()):
        torch.testing.assert_close(state, before, rtol=0, atol=0)
    assert torch.equal(space(x), model(x))
    supernet = raynas.Supernet(space, Example.of(x))
    widest = supernet.extract(supernet.space.widest)
    assert type(widest) is SmallResNet and vars(widest).keys() == vars(model).keys()
    assert b"raynas" not in cloudpickle.dumps(supernet.extract(draw(supernet.space, 1)[0]))


class Between(nn.Module):
    """Three layers, with some code of the test's between the first two."""

    def __init__(self, code, width=32):
        super().__init__()
        self.first, self.code = nn.Conv2d(3, 32, 3), code
        self.second, self.head = nn.Conv2d(width, 32, 1), nn.Linear(32 * 36, 4)

    def forward(self, x):
        return self.head(self.second(self.code(self.first(x))).relu().flatten(1))


@pytest.mark.parametrize(
    ("code", "width", "reason"),
    [
        (lambda x: x.cumsum(1), 32, "depends on their order"),
        (lambda x: x.flip(1) + x, 32, "depends on their order"),
        (lambda x: x[:, :24], 24, "a fixed number of them, by slice"),
        (lambda x: x * torch.arange(32.0)[:, None, None], 32, "something of a fixed size"),
        (lambda x: x.reshape(len(x), 32, 6, 6), 32, "fails without all of it"),
        (lambda x: torch.cat(x.split([8, 24], 1)[::-1], 1), 32, "unequal parts"),
    ],
)
def test_what_cannot_be_followed_stays_whole_with_its_reason_and_the_rest_is_cut(
    code, width, reason
):
    supernet, _ = check_family(Between(code, width), images(8))
    assert names_of(supernet) == ["second.width"] and reason in supernet.stays_whole["first.width"]
    assert "refuses a height of 7" in supernet.stays_whole["resolution"]


@pytest.mark.parametrize(
    ("code", "width"),
    [
        (lambda x: torch.mul(*x.chunk(2, 1)), 16),
        (lambda x: torch.cat([x, x.relu()], 1), 64),
        (lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(), 32),
        (nn.GroupNorm(4, 32), 32),
        (nn.Conv2d(32, 64, 1, groups=4), 64),
        (nn.PReLU(32), 32),
    ],
)
def test_channels_are_followed_through_gates_copies_groups_and_flattening(code, width):
    assert names_of(check_family(Between(code, width), images(8))[0]) == [
        "first.width",
        "second.width",
    ]


def test_a_head_that_only_training_uses_keeps_its_input_whole():
    class Auxiliary(Between):
        def forward(self, x):
            if self.training:
                self.extra(self.first(x))
            return super().forward(x)

    model = Auxiliary(nn.ReLU())
    model.extra = nn.Conv2d(32, 4, 1)
    assert names_of(check_family(model, images(8))[0]) == ["second.width"]


def test_a_map_keeps_its_size_at_every_resolution_that_the_model_takes():
    supernet, _ = check_family(UNet(), torch.rand(2, 3, 32, 48))
    space = supernet.space
    assert space.choices[0].options == ("16", "24", "32")  # the others do not halve twice
    network = supernet.extract(space.path(space.architecture(space.widest) | {"resolution": "16"}))
    assert network.resize.size == (16, 24)
    assert network(torch.rand(1, 3, 32, 48)).shape == (1, 2, 32, 48)
    fixed = raynas.elastic(UNet(), images(), resolution=False)
    assert "resolution" not in names_of(raynas.Supernet(fixed, (3, 64, 64)))


def test_images_get_the_model_s_own_normalisation_and_no_other():
    x, model = images(), timm.create_model("test_resnet").eval()
    mean, std = (torch.tensor(model.pretrained_cfg[n])[:, None, None] for n in ("mean", "std"))
    with_statistics = raynas.Supernet(raynas.elastic(model, x), (3, 64, 64)).eval()
    assert_close(with_statistics(x), model((x - mean) / std))
    plain = SmallResNet(3).eval()
    assert_close(raynas.Supernet(raynas.elastic(plain, x), (3, 64, 64)).eval()(x), plain(x))
    given = raynas.elastic(plain, x, mean=[0.5] * 3, std=[0.25] * 3)
    assert_close(raynas.Supernet(given, (3, 64, 64)).eval()(x), plain(4 * x - 2))


def test_sorting_puts_the_channels_that_matter_first_and_keeps_the_function(digits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    with torch.no_grad():
        model[3].weight[:, np.arange(32) % 4 != 3] = 0
    x = torch.rand(5, 1, 8, 8)
    supernet = raynas.Supernet(raynas.elastic(model, x), (1, 8, 8))
    damage = sort_channels(supernet, Classification(), digits.split(0), torch.device("cpu"))
    assert damage["1.width"] == [0, 0, 0]  # since the first eight channels hold everything
    for width in ("32", "8"):
        assert_close(supernet.extract(supernet.space.path({"1.width": width}))(x), model(x))


@pytest.mark.parametrize(
    ("model", "example", "options", "message"),
    [
        ("resnet18", images(), {}, "takes an nn.Module, not a str"),
        (SmallResNet(3), (3, 64, 64), {}, "example must be a batch"),
        (SmallResNet(1), images(), {}, "fails on the example: .*1 channels"),
        (chain(3, 2), images(8), {}, "a search space already"),
        (nn.ReLU(), images(), {}, "no weights"),
        (SmallResNet(3), images(), {"mean": [0.5]}, "both mean and std"),
    ],
)
def test_bad_input_is_refused_by_name(model, example, options, message):
    with pytest.raises(RaynasError, match=message):
        raynas.elastic(model, example, **options)
