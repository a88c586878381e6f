"""MACs against hand counts. An 8x8 image is also a sequence of L = 8 rows of E = 8 values."""

import networkx as nx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import flop_registry, register_flop_formula
from toys import SHAPE

from raynas import Cell, Choice, RaynasError, Supernet

L = E = 8
ATTENTION = 4 * L * E * E + 2 * L * L * E
CROSS = 2 * L * E * E + 2 * 3 * E * E + 2 * L * 3 * E  # to three keys
FEED = 2 * L * E * 16


class Applied(nn.Module):
    """Calls `function(rows, *parts)`. A tuple among the parts is the shape of a weight."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        made = (nn.Parameter(torch.randn(p)) if isinstance(p, tuple) else p for p in parts)
        self.parts = nn.ParameterList(made)

    def forward(self, images):
        outputs = [self.function(image, *self.parts) for image in images]
        firsts = [out[0] if isinstance(out, tuple) else out for out in outputs]
        return torch.stack([out.sum()[None] for out in firsts])


def supernet_with(option):
    return Supernet(Choice(plain=Applied(lambda x: x), tried=option, key="layer"), SHAPE)


def macs_of(function, *parts):
    space = supernet_with(Applied(function, *parts)).space
    assert space.cost((0,))["macs"] == 0
    return space.cost((1,))["macs"]


def call(x, layer):
    return layer(x)


def encoder(**options):
    return nn.TransformerEncoderLayer(E, 2, 16, **options)


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", request.param)
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(request.param)
    yield
    torch._C._set_mkldnn_enabled(before)


@pytest.mark.parametrize("weights", [True, False])
def test_multi_head_attention(kernels, weights):
    def attend(keys):
        return lambda x, layer: layer(x, *[keys(x)] * 2, need_weights=weights)

    layer = nn.MultiheadAttention(E, 2, batch_first=True)
    assert macs_of(attend(lambda x: x), layer) == ATTENTION
    assert macs_of(attend(lambda x: x[:, :3]), layer) == CROSS
    narrow = nn.MultiheadAttention(E, 2, batch_first=True, kdim=4, vdim=4)
    assert macs_of(attend(lambda x: x[:, :3, :4]), narrow) == CROSS - 2 * 3 * 4 * E
    learned = macs_of(lambda x, m, q: m(q.expand(len(x), -1, -1), x, x), layer, (1, 3, E))
    assert learned == CROSS


def test_transformer_layers(kernels):
    assert macs_of(call, encoder(batch_first=True)) == ATTENTION + FEED
    assert macs_of(lambda x, m: m(x.transpose(0, 1)), encoder(norm_first=True)) == ATTENTION + FEED
    stack = nn.TransformerEncoder(encoder(batch_first=True), 3)
    assert macs_of(call, stack) == 3 * (ATTENTION + FEED)
    unpadded = torch.zeros(1, L, dtype=torch.bool)
    masked = macs_of(lambda x, m: m(x, src_key_padding_mask=unpadded), stack)
    assert masked == 3 * (ATTENTION + FEED)
    decoder = nn.TransformerDecoderLayer(E, 2, 16, batch_first=True)
    assert macs_of(lambda x, m: m(x, x[:, :3]), decoder) == ATTENTION + CROSS + FEED


@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("width", [2, 1])
def test_scaled_dot_product_attention(key_heads, width):
    def attend(x):
        query = x.view(1, 4, L, 2)
        key = query[:, :key_heads, :5]
        value = key[..., :width]
        return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    assert macs_of(attend) == 4 * L * 5 * (2 + width)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers(kernels, kind, gates):
    def layer(**options):
        return getattr(nn, kind)(E, 5, batch_first=True, **options)

    step = gates * 5 * (E + 5)
    assert macs_of(call, layer()) == macs_of(call, layer(bias=False)) == L * step
    deep = layer(num_layers=2, bidirectional=True)
    assert macs_of(call, deep) == 2 * L * (step + gates * 5 * (10 + 5))
    assert macs_of(lambda x, cell: cell(x[:, 0]), getattr(nn, f"{kind}Cell")(E, 5)) == step


@pytest.mark.parametrize(
    ("function", "parts", "macs"),
    [
        (call, [nn.LSTM(E, 5, batch_first=True, proj_size=3)], L * (4 * 5 * (E + 3) + 5 * 3)),
        (lambda x, m: m(x, x[..., :3]), [nn.Bilinear(E, 3, 5)], L * 5 * (E * 3 + 3)),
        (lambda x, w: torch.einsum("ble,ef->blf", x, w), [(E, 5)], L * E * 5),
        (lambda x: torch.einsum("ble,bme->blm", x, x), [], L * L * E),
        (lambda x, w: torch.mv(x[0], w), [(E,)], L * E),
        (lambda x, w: x @ w, [(E,)], L * E),
        (lambda x, w: torch.addmv(w, x[0], w), [(E,)], L * E),
        (lambda x, w: torch.dot(x[0, 0], w), [(E,)], E),
        (lambda x, w, b: torch.addbmm(b, x.view(2, 4, E), w), [(2, E, 5), (4, 5)], L * E * 5),
        (lambda x, w: x[0].clone().addmm_(x[0], w), [(E, E)], L * E * E),
        (call, [nn.ConvTranspose2d(1, 3, 4, stride=2)], 64 * 3 * 16),
        (call, [nn.ConvTranspose1d(8, 6, 3, stride=2, groups=2)], 8 * 8 * 3 * 3),
        (call, [nn.Conv1d(8, 6, 3, groups=2)], 6 * 6 * 4 * 3),
        (lambda x, m: m(x.view(1, 4, 4, 4)), [nn.Conv3d(1, 2, 3)], 2 * 8 * 27),
        # A state that starts as zeros, and a weight that the image is written into.
        (lambda x, w: w.new_zeros(1, E) @ w + torch.zeros(1, E) @ w, [(E, E)], 2 * E * E),
        (lambda x, w: (y := w.clone(), y[0].copy_(x[0, 0]), y @ w)[2], [(E, E)], E * E * E),
        # Work on weights alone.
        (lambda x, a, b: x @ (a @ b), [(E, 2), (2, 5)], L * E * 5),
        (call, [parametrizations.spectral_norm(nn.Linear(E, 5))], L * E * 5),
        (call, [parametrizations.weight_norm(nn.Linear(E, 5))], L * E * 5),
        (call, [parametrizations.orthogonal(nn.Linear(E, E), orthogonal_map="cayley")], L * E * E),
        (call, [nn.utils.spectral_norm(nn.Linear(E, 5))], L * E * 5),
    ],
)
def test_products_and_convolutions(function, parts, macs):
    assert macs_of(function, *parts) == macs


def test_making_a_cell_s_weights_is_free():
    options = {"conv": lambda c, s: parametrizations.spectral_norm(nn.Conv2d(c, c, 3, padding=1))}
    assert Supernet(Cell(nx.DiGraph([(0, 1)]), options), SHAPE).space.cost((0,))["macs"] == 64 * 9


def test_a_deformable_convolution():
    layer = pytest.importorskip("torchvision.ops").DeformConv2d(1, 4, 3)
    assert macs_of(lambda x, m: m(x[None], torch.zeros(1, 18, 6, 6)), layer) == 4 * 36 * 9


def test_a_vision_transformer_s_block():
    block = pytest.importorskip("timm.models.vision_transformer").Block(192, 3)
    network = nn.Sequential(nn.Flatten(1, 2), Choice(block=block))
    macs = Supernet(network, (1, 197, 192)).space.cost((0,))["macs"]
    assert macs == 12 * 197 * 192**2 + 2 * 197**2 * 192 == 102_049_152


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (call, [nn.Sequential(nn.LayerNorm(E), nn.RMSNorm(E), nn.GroupNorm(2, L), nn.PReLU(L))]),
        (call, [nn.Sequential(nn.BatchNorm1d(L), nn.InstanceNorm1d(L, affine=True))]),
        (lambda x, m: m(x.long()), [nn.Embedding(4, 3)]),
        (lambda x, m: m(x[0].long()), [nn.EmbeddingBag(4, 3)]),
        (lambda x, w: torch.where(x > w, x * w + w, w).lerp(x, w).mul_(w) ** w, [(E,)]),
        (
            lambda x, w: torch.cat([x, w], 1)[:, torch.arange(3)] + w[0, x.long()[0, 0, 0]],
            [(1, 2, E)],
        ),
        (lambda x, w: functional.grid_sample(x[None], w, align_corners=True), [(1, 2, 2, 2)]),
    ],
)
def test_norms_lookups_and_elementwise_weights_are_free(function, parts):
    assert macs_of(function, *parts) == 0


@torch.library.custom_op("macs_test::mix", mutates_args=())
def mix(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@pytest.mark.parametrize(
    ("function", "parts", "name"),
    [
        (mix, lambda: [(E, E)], "macs_test::mix"),
        (lambda x, w: mix(x, w.t() * 2), lambda: [(E, E)], "macs_test::mix"),
        (lambda x, w: torch.sparse.mm(w.to_sparse(), x[0]), lambda: [(L, L)], "aten::.* sparse"),
        (lambda x, w: w.to_sparse() @ x[0], lambda: [(L, L)], "aten::mm on sparse"),
        (call, lambda: [torch.ao.nn.quantized.dynamic.Linear(E, 4)], "quantized::linear_dynamic"),
        (lambda x, w: torch.cdist(x, w, p=1), lambda: [(1, 3, E)], "aten::_cdist"),
    ],
)
def test_weights_that_cannot_be_counted_are_refused(function, parts, name):
    with pytest.raises(RaynasError, match=f"option 'tried' of choice 'layer' gives .* to {name}"):
        macs_of(function, *parts())


def test_an_operator_with_a_registered_formula_is_counted():
    register_flop_formula(torch.ops.macs_test.mix)(lambda x, w, **_: 2 * x[1] * w[0] * w[1])
    try:
        assert macs_of(lambda x, w: mix(x, w), (E, 5)) == L * E * 5
    finally:
        del flop_registry[torch.ops.macs_test.mix]


STORED = {
    "attention": lambda: Applied(call, encoder(batch_first=True)),
    "decoder": lambda: Applied(lambda x, m: m(x, x), nn.TransformerDecoderLayer(E, 2, 16)),
    "lstm": lambda: Applied(call, nn.LSTM(E, 5, batch_first=True)),
    "low rank": lambda: Applied(lambda x, a, b: x @ (a @ b), (E, 2), (2, 5)),
    "spectral": lambda: Applied(call, nn.utils.spectral_norm(nn.Linear(E, 5))),
    "convolution": lambda: Applied(call, nn.Conv2d(1, 2, 3)),
}
FINGERPRINTS = {
    "attention": "8ac8ce0298c74eed",
    "decoder": "e4cb4c01a5c04042",
    "lstm": "d4ba356988e33e60",
    "low rank": "61208183e6f2037d",
    "spectral": "12919f848ccfc536",
    "convolution": "a9b37f19ea5b43a4",
}


@pytest.mark.parametrize("name", STORED)
def test_fingerprints_are_those_that_version_0_2_0_stored(name):
    assert supernet_with(STORED[name]()).fingerprint()[:16] == FINGERPRINTS[name]
