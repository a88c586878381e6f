"""The zoo's networks, by their counts for 1,000 classes, and loading weights into them."""

import pytest
import torch
from safetensors.torch import save_file
from toys import counted_cost

from raynas import RaynasError, zoo
from raynas.networks.blocks import without_classifier

COUNTS = {
    "nasnet": (88_753_150, 23_783_414_658),
    "nasnet-mobile": (5_289_978, None),  # ports differ in how they pad
    "pnasnet": (86_057_668, 24_937_395_792),
    "naonet": (11_353_831, 1_243_996_992),
    "snas": (4_238_875, 474_169_400),
    "amoebanet": (4_985_475, 569_705_600),
    "enas": (4_606_740, None),  # no measured count is known; this is the network as described
    "darts": (4_718_752, 529_911_552),
    "pc-darts": (5_270_560, 571_137_408),
    "gdas": (5_345_075, 581_009_000),
    "robnet": (12_756_448, 1_412_137_344),
    "proxylessnas": (7_119_848, 465_260_160),
    "proxylessnas-mobile": (4_080_512, 320_427_584),
    "fairnas-a": (4_651_352, 388_122_848),
    "fairnas-b": (4_506_272, 345_297_632),
    "fairnas-c": (4_397_864, 321_024_992),
    "scarlet-a": (6_707_720, 365_307_392),
    "scarlet-b": (6_531_556, 326_853_440),
    "scarlet-c": (6_073_684, 280_082_912),
    "moga-a": (5_159_802, 304_042_176),
    "moga-b": (5_506_236, 248_634_720),
    "moga-c": (5_488_200, 221_089_920),
    "dna-a": (4_243_318, 335_141_728),
    "dna-b": (4_918_180, 392_492_032),
    "dna-c": (5_273_896, 450_138_976),
    "dna-d": (6_409_486, 592_837_792),
    "fbnet-v1": (5_572_200, 384_960_160),
    "fbnet-v2": (7_022_880, 237_605_592),
    "mnasnet": (4_383_312, 314_415_872),
    "spos": (3_558_464, 322_918_720),
    "resnet18": (11_689_512, None),
    "resnet50": (25_557_032, None),
    "mobilenet-v3": (5_483_032, None),
    "efficientnet": (5_288_548, None),
}


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_network_has_its_counts_and_gives_embeddings_of_small_grey_images(name):
    (params, macs), side = COUNTS[name], zoo.MODELS[name].side
    with torch.device("meta"):
        network = zoo.create(name).eval()
        assert sum(parameter.numel() for parameter in network.parameters()) == params
        assert not macs or counted_cost(network, torch.zeros(1, 3, side, side))["macs"] == macs
        count, width = without_classifier(network, 1000)(torch.zeros(2, 1, 33, 35)).shape
    assert count == 2 and 500 <= width != 1000


def test_spos_starts_from_weights_of_the_usual_size():
    """The published ones, of deviation 1 / inputs, are too small for a short training."""
    for layer in zoo.create("spos").modules():
        if isinstance(layer, torch.nn.Conv2d):
            assert layer.weight.std() * layer.weight[0].numel() ** 0.5 > 0.4


def test_smash_and_unknown_names_are_explained():
    with pytest.raises(RaynasError, match="SMASH published no network"):
        zoo.create("smash")
    with pytest.raises(RaynasError, match="did you mean 'proxylessnas'"):
        zoo.create("proxyless")


def test_weights_load_from_a_file_or_in_another_program_s_order(tmp_path):
    source, images = zoo.create("fairnas-c").eval(), torch.rand(2, 1, 32, 32)
    state = {n: x + 0.1 * torch.rand(x.shape) for n, x in source.network.state_dict().items()}
    source.network.load_state_dict(state)
    save_file(state, file := tmp_path / "w.safetensors")
    foreign = {f"module.{index}.{name}": x for index, (name, x) in enumerate(state.items())}
    for weights in (file, foreign):
        loaded = zoo.create("fairnas-c", 7, weights).eval()
        assert loaded(images).shape == (2, 7)
        torch.testing.assert_close(
            without_classifier(loaded, 7)(images), without_classifier(source, 1000)(images)
        )
    with pytest.raises(RaynasError, match=r"another network: .* has shape"):
        zoo.create("fairnas-b", 7, file)
    with pytest.raises(RaynasError, match="another network: they lack"):
        zoo.create("resnet18", 7, file)
    torch.save(state, pickled := tmp_path / "w.pth")
    with pytest.raises(RaynasError, match="pickle"):
        zoo.create("fairnas-c", 7, pickled)


def test_hub_weights_come_by_name_and_a_failure_names_the_way_out(tmp_path, monkeypatch):
    state = zoo.create("mnasnet").network.state_dict()
    save_file(state, file := tmp_path / "model.safetensors")
    hub = {("timm/mnasnet_100.rmsp_in1k", "model.safetensors"): file}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place: hub[place])
    loaded = zoo.create("mnasnet", 5, weights=True).network
    assert torch.equal(loaded.conv_stem.weight, state["conv_stem.weight"])
    with pytest.raises(RaynasError, match=r"cannot download .*resnet18.* --no-pretrained"):
        zoo.create("resnet18", weights=True)
