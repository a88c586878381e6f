import networkx as nx
import pytest
import torch
from torch import nn
from toys import EDGE_OPTIONS, SHAPE, Tangle, cells, chain, counted_cost, draw, layer, supernet_of

from raynas import Cell, Choice, RaynasError, Supernet
from raynas.inputs.spaces import build_supernet
from raynas.networks import SPACES


def test_macs_equal_a_hand_count():
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding=1),
        Choice(wide=nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), norm=nn.BatchNorm2d(4)),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 10),
    )
    space = Supernet(network, SHAPE).space
    macs, params = 4 * 4 * 4 * 9 + 16 * 10, (36 + 4) + (160 + 10)
    assert space.cost((0,)) == {"macs": macs + 4 * 4 * 4 * 2 * 9, "params": params + 72}
    assert space.cost((1,)) == {"macs": macs, "params": params + 8}


@pytest.mark.parametrize("space", [chain, cells, Tangle])
def test_an_extracted_path_has_its_cost_and_its_logits(space):
    supernet, images = supernet_of(space).eval(), torch.rand(3, *SHAPE)
    for path in draw(supernet.space, 25):
        module = supernet.extract(path)
        assert supernet.space.cost(path) == counted_cost(module, images[:1])
        assert not any(isinstance(m, Choice | Cell) for m in module.modules())
        supernet.select(path)
        torch.testing.assert_close(module(images), supernet(images))


def test_an_extracted_path_shares_nothing():
    supernet = supernet_of(Tangle)
    module = supernet.extract(draw(supernet.space, 1)[0])
    theirs = {tensor.data_ptr() for tensor in supernet.state_dict().values()}
    assert not theirs & {tensor.data_ptr() for tensor in module.state_dict().values()}


@pytest.mark.parametrize(
    ("name", "classes", "side", "path", "params", "macs"),
    [
        ("nasbench201", 10, 32, "014010", 73_306, 7_783_040),
        ("nasbench201", 10, 32, "333132", 1_073_466, 153_272_960),
        ("nasbench201", 100, 32, "222222", 247_156, 31_381_760),
        ("nasbench201", 120, 16, "333333", 1_538_696, 55_037_440),
        ("nasbench-macro", 10, 32, "00000000", 387_882, 7_713_280),
        ("nasbench-macro", 10, 32, "11111111", 1_588_874, 53_246_464),
        ("nasbench-macro", 10, 32, "22212220", 1_985_514, 85_164_544),
    ],
)
def test_built_in_spaces_have_the_published_costs(name, classes, side, path, params, macs):
    space = Supernet(SPACES[name](3, classes), (3, side, side)).space
    assert space.size == {"nasbench201": 5**6, "nasbench-macro": 3**8}[name]
    assert space.cost(tuple(map(int, path))) == {"macs": macs, "params": params}


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 13), (3, 28, 28)])
def test_built_in_spaces_scale_to_any_image(name, shape):
    scale = (
        {"width": 4, "depth": 1} if "nasbench" in name or name == "unet" else {"multiplier": 0.1}
    )
    supernet = build_supernet(
        name, {"width": 2, "depth": 3} if name == "darts" else scale, shape, 3, 0
    )
    assert supernet(torch.rand(2, *shape)).shape == (2, 3, *(shape[1:] if name == "unet" else ()))


def test_choices_are_named_by_key_or_place():
    names = [choice.name for choice in supernet_of(Tangle).space.choices]
    assert names[:4] == ["outer", "outer.options.1.0", "tied", "repeat"]
    assert {"cell.0->2", "cell.inputs of 3"} < set(names)


def test_a_cell_sums_its_edges_with_inputs_in_sorted_order():
    class Scale(nn.Module):
        def forward(self, x):
            return 10 * x

    cell = Cell(nx.DiGraph([(1, 2), (2, 3), (0, 3)]), {"scale": lambda channels, stride: Scale()})
    first, second = torch.full((1, 1, 1, 1), 1.0), torch.full((1, 1, 1, 1), 2.0)
    assert cell(first, second).item() == 10 * 1 + 100 * 2


def test_dead_edges_do_not_run():
    supernet, image = supernet_of(cells), torch.rand(1, *SHAPE)
    spent = []
    for path in [(1, 1, 0), (0, 1, 0)]:
        supernet.select(path)
        spent.append(counted_cost(supernet, image)["macs"])
    assert spent == [supernet.space.cost((0, 1, 0))["macs"]] * 2


def test_the_fingerprint_follows_structure_and_not_weights():
    def fingerprint(padding):
        return Supernet(Choice(a=nn.Conv2d(1, 2, 3, padding=padding)), SHAPE).fingerprint()

    assert fingerprint(1) == fingerprint(1) != fingerprint(0)


def edge(**options):
    return Cell(nx.DiGraph([(0, 1)]), options or EDGE_OPTIONS, key="c")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [Choice(a=nn.Identity(), b=nn.AvgPool2d(2))], "'b' of choice '0' .* 1x4x4.*1x8x8"),
        (
            lambda: [Choice(a=nn.Identity(), b=nn.Conv2d(3, 1, 1))],
            "'b' .* fails on an input of 1x8x8",
        ),
        (lambda: [nn.Identity()], "nothing to search"),
        (lambda: [Choice()], "at least one option"),
        (lambda: [Choice([nn.Identity()])], "need names"),
        (lambda: [Choice(a=nn.Identity)], "not an nn.Module"),
        (lambda: [layer(1, "k"), Choice(a=nn.Identity(), key="k")], "tied as 'k'"),
        (lambda: [edge(a=nn.Identity())], "must be a factory"),
        (lambda: [edge(a=lambda c, s: nn.ReLU(inplace=True))], "changes its input"),
        (lambda: [Cell(nx.DiGraph([(0, 1), (1, 0)]), EDGE_OPTIONS)], "without cycles"),
        (lambda: [Cell(nx.DiGraph([(0, 2), (1, 2)]), EDGE_OPTIONS)], "called with 1 inputs"),
        (lambda: [edge(), Cell(nx.path_graph(3, nx.DiGraph), EDGE_OPTIONS, "c")], "differ in"),
    ],
)
def test_a_wrong_space_is_explained(layers, message):
    with pytest.raises(RaynasError, match=message):
        Supernet(nn.Sequential(*layers()), SHAPE)
