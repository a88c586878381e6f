"""The DARTS space, its genotypes, and the differentiable searches."""

import copy
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from test_priors import kept_cell, shaken
from torch.nn import functional
from toys import SHAPE, SMALL, cells, chain, counted_cost, draw, supernet_of

import raynas
from raynas import RaynasError
from raynas.cluster.workers import Workers
from raynas.darts.mixing import Mixing
from raynas.darts.relaxation import MixedCell, Relaxation
from raynas.darts.trainer import DartsSettings, DartsTrainer
from raynas.data import ordering
from raynas.data.dataset import load_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import TRAIN
from raynas.engine.kernels import faster_kernels
from raynas.engine.trainer import Trainer, TrainingSettings, weights_of
from raynas.inputs.spaces import build_network, build_supernet
from raynas.networks.cell_operations import SEARCHED
from raynas.networks.darts import genotype_network
from raynas.space.genotypes import Genotype
from raynas.space.priors import Prior, PriorSettings
from raynas.supernet.overrides import overridden
from raynas.zoo.cells import GENOTYPES, genotype

CPU = torch.device("cpu")
V1 = genotype(
    "sep3:1 sep3:0 skip:0 sep3:1 skip:0 sep3:1 sep3:0 skip:2",
    "max3:0 max3:1 skip:2 max3:0 max3:0 skip:2 skip:2 avg3:0",
)
PC_IMAGE = genotype(
    "skip:1 sep3:0 sep3:0 skip:1 sep3:1 sep3:3 sep3:1 dil5:4",
    "sep3:0 skip:1 dil5:2 max3:1 sep3:2 sep3:1 sep5:0 sep3:3",
)
MAP = genotype(
    "skip:1 sep3:0 sep3:1 dil3:2 sep5:1 sep3:2 sep5:1 sep3:0",
    "avg3:1 sep3:0 dil3:2 sep5:1 max3:1 max3:0 dil5:1 sep3:2",
)
SETTINGS = {name: SMALL[name] for name in ("cluster", "scoring", "progress")} | {
    "training": {"epochs": 3},
    "confirm": {"trainings": 3, "epochs": 2, "random": 1, "stop_early": False},
}


def relax(space, scale=None, partial=1, shape=SHAPE, mixing=Mixing, **options):
    supernet = build_supernet(space, scale or {}, shape, 10, 0)
    network = build_network(space, scale or {}, shape, 10, relaxed=True)
    mixed = mixing(supernet.space, edge_weights=partial > 1, **options)
    return Relaxation(supernet, network, mixed, partial)


@pytest.mark.parametrize(
    ("found", "cifar", "imagenet"),
    [
        (V1, (3_169_414, 500_987_520), (4_510_432, 505_864_704)),
        (GENOTYPES["darts"], (3_349_342, 528_359_040), (4_718_752, 529_911_552)),
        (GENOTYPES["pc-darts"], (3_634_678, 556_670_592), (5_270_560, 571_137_408)),
        (PC_IMAGE, (3_721_510, 570_466_944), (5_342_464, 581_627_328)),
        (MAP, (4_042_702, 632_426_112), (5_629_216, 627_152_640)),
    ],
)
def test_a_published_genotype_has_its_counts(found, cifar, imagenet):
    with torch.device("meta"):
        for counts, side, scale in ((cifar, 32, ()), (imagenet, 224, (1000, 48, 14, "imagenet"))):
            network = genotype_network(repr(found), 3, *scale).eval()
            cost = counted_cost(network, torch.zeros(1, 3, side, side))
            assert (cost["params"], cost["macs"]) == counts


@pytest.mark.parametrize("stem", ["cifar", "imagenet"])
def test_a_path_of_the_space_is_its_genotype_s_network(stem):
    supernet = build_supernet("darts", {"width": 4, "depth": 3, "stem": stem}, (1, 9, 11), 10, 0)
    assert supernet.space.size == (180 * 7**8) ** 2
    [path] = draw(supernet.space, 1)
    text = repr(Genotype.of(supernet.space.architecture(path)))
    assert supernet.space.path(Genotype.parse(text).architecture()) == path
    network, images = genotype_network(text, 1, 10, 4, 3, stem).eval(), torch.rand(2, 1, 9, 11)
    network.load_state_dict(supernet.extract(path).network.state_dict())
    supernet.select(path)
    torch.testing.assert_close(network(images), supernet.eval()(images))
    assert counted_cost(network, images[:1]) == supernet.space.cost(path)


@pytest.mark.parametrize(("partial", "params"), [(1, 1_930_618), (4, 299_578)])
def test_the_search_networks_have_their_counts(partial, params):
    network = relax("darts", partial=partial).network
    assert sum(p.numel() for p in network.parameters()) + 2 * 48 * 9 == params  # for grey images


def test_genotypes_are_read_as_people_paste_them():
    text = repr(V1)
    for form in (
        text.replace("[2, 3, 4, 5]", "range(2, 6)"),
        f"03/01 10:12:01 PM genotype = {text}\r\n",
        "DARTS_V1 = " + text.replace("), ", "),\n    ").replace("'", '"'),
        f"Genotype({V1.normal}, (2, 3, 4, 5), {V1.reduce}, list(range(2, 6)))",
    ):
        assert Genotype.parse(form) == V1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[2, 3, 4, 5])", "[2, 3, 4, 5]", "malformed"),
        ("[2, 3, 4, 5])", "[2, 3, 4, 5]).run()", "something follows"),
        ("[2, 3, 4, 5])", "open('made', 'w'))", "reduce_concat is .*open.*not a plain list"),
        ("[2, 3, 4, 5])", "range(10**12))", "not a plain list"),
        ("[2, 3, 4, 5])", "range(1000000000000))", "the cell has nodes 0 to 5"),
        ("[2, 3, 4, 5])", "[4, 5])", r"reduce_concat is \[4, 5\], but the space joins"),
        ("reduce=", "reduction=", "this one has normal, normal_concat, reduction"),
        ("('sep_conv_3x3', 1), ", "", "normal has 5 entries"),
        ("('skip_connect', 2)]", "('skip_connect', 5)]", "node 5 of .* normal cell reads 5"),
        ("('skip_connect', 2)]", "('skip_connect', 0)]", "node 5 of .* reads 0 twice"),
        ("('skip_connect', 2)]", "(2, 'skip_connect')]", r"not \('operation', source\)"),
    ],
)
def test_a_malformed_genotype_is_named(old, new, message):
    with pytest.raises(RaynasError, match=message):
        Genotype.parse(repr(V1).replace(old, new)).architecture()


def as_published(cell, *nodes):
    """Every option on every edge by itself, as the papers write it."""
    nodes, graph = dict(enumerate(nodes)), cell.graph
    for (source, target), options, (own, *weights) in zip(
        graph.edges, cell.edges, cell.weights, strict=True
    ):
        x = nodes[source]
        part, rest = x.tensor_split([x.shape[1] // cell.partial], 1)
        out = sum(w / own * option(part) for option, w in zip(options, weights, strict=False))
        if cell.partial > 1:
            rest = rest if rest.shape[2] == out.shape[2] else functional.max_pool2d(rest, 2)
            out = functional.channel_shuffle(torch.cat([out, rest], 1), cell.partial)
        nodes[target] = nodes.get(target, 0) + own * out
    return torch.cat([nodes[node] for node in graph.outputs], 1)


@pytest.mark.parametrize(
    ("space", "scale", "partial"),
    [
        ("darts", {"width": 4, "depth": 3}, 1),
        ("darts", {"width": 8, "depth": 3}, 4),
        (cells, {}, 2),
    ],
)
def test_a_mixed_cell_gives_the_published_outputs_and_gradients(space, scale, partial, monkeypatch):
    relaxed = relax(space, scale, partial, mixing=shaken, transitions=True).double()
    images, results = torch.rand(4, *SHAPE).double(), []
    for forward in (MixedCell.forward, as_published):
        monkeypatch.setattr(MixedCell, "forward", forward)
        relaxed.weights = relaxed.mixing()
        logits = relaxed(images)
        wanted = list(relaxed.parameters())
        gradients = torch.autograd.grad(logits.square().sum(), wanted, materialize_grads=True)
        results.append([logits, *gradients])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", SEARCHED)
@pytest.mark.parametrize(("stride", "size"), [(1, (8, 6)), (2, (8, 6)), (1, (5, 4)), (2, (7, 1))])
def test_the_engine_s_routes_keep_each_operation_s_gradients(name, stride, size):
    operation, results = SEARCHED[name](4, stride), []
    x = torch.randn(3, 4, *size).to(memory_format=torch.channels_last).requires_grad_()
    for routes in ({}, faster_kernels(operation)):
        with overridden(routes):
            y = operation(x)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *operation.parameters()])])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_second_order_gradient_is_that_of_the_unrolled_loss(digits, device):
    relaxed = relax(cells, mixing=shaken)
    for module in relaxed.modules():  # a central difference fails at ReLU's kink
        if isinstance(module, torch.nn.Sequential) and isinstance(module[0], torch.nn.ReLU):
            module[0] = torch.nn.Softplus()
    settings = TrainingSettings(precision="fp32", learning_rate=1, nesterov=False, clip=None)
    trainer = DartsTrainer(
        relaxed,
        digits.split(TRAIN),
        settings,
        0,
        torch.device(device),
        darts=DartsSettings(order=2),
    )
    relaxed.weights = relaxed.weights.to(device)
    before, twin = trainer.state(), copy.deepcopy(relaxed)
    found = trainer.architecture_gradient()
    for name, array in trainer.state().items():
        assert "running" in name or "tracked" in name or np.array_equal(array, before[name])

    def loss(weights, batches):
        images, labels, *_ = batches.get(0)
        logits = torch.func.functional_call(twin, weights, images)
        return functional.cross_entropy(logits, labels, label_smoothing=0.1)

    mix, weights = twin.weights.requires_grad_(), dict(twin.network.named_parameters("network"))
    steps = torch.autograd.grad(
        loss(weights, trainer._batches), [*weights.values()], None, True, True
    )
    ahead = {n: w - (g + 5e-4 * w) for (n, w), g in zip(weights.items(), steps, strict=True)}
    [exact] = torch.autograd.grad(loss(ahead, trainer._held_out), mix)
    [first] = torch.autograd.grad(
        loss({n: w.detach() for n, w in ahead.items()}, trainer._held_out), mix
    )
    assert (found - exact).norm() < 0.05 * (first - exact).norm()


def test_the_warm_up_leaves_the_prior_alone_and_the_regulariser_holds_to_it(digits):
    space = supernet_of(cells).space
    prior, distances = Prior.of(space, draw(space, 20), range(20), PriorSettings(top=0.3)), []
    for weight in (0, 10):
        relaxed = relax(cells, transitions=True, prior=prior, smoothing=0.01)
        darts = DartsSettings(warmup=0.3, prior_weight=weight, learning_rate=0.1)
        trainer = DartsTrainer(
            relaxed, digits.split(TRAIN), TrainingSettings(epochs=3), 0, CPU, darts=darts
        )
        trainer.fit_until(int(0.3 * trainer.steps))
        assert relaxed.mixing.distance() < 0.05
        trainer.fit()
        distances.append(relaxed.mixing.distance().item())
    assert distances[1] < distances[0] / 3


def test_drop_path_and_the_auxiliary_head_train_but_are_not_part_of_the_network(digits):
    supernet = build_supernet("darts", {"width": 4, "depth": 3}, SHAPE, 10, 0)
    path, states = supernet.space.path(V1.architecture()), {}
    for name, extra in {
        "plain": {},
        "drop": {"drop_path": 0.9},
        "head": {"auxiliary": 0.4},
    }.items():
        settings = TrainingSettings(epochs=1, batch=400, **extra)
        trainer = Trainer(supernet.extract(path), digits.split(TRAIN), settings, 0, CPU)
        trainer.fit_until(1)
        resumed = Trainer(supernet.extract(path), digits.split(TRAIN), settings, 0, CPU)
        resumed.load(1, trainer.state())
        trainer.fit()
        resumed.fit()
        np.testing.assert_equal(resumed.state(), trainer.state())
        states[name] = weights_of(trainer.state())
    stem = "network.stem.first.0.weight"
    assert states["head"].keys() == states["plain"].keys()
    assert not any(np.allclose(states[n][stem], states["plain"][stem]) for n in ("drop", "head"))


@pytest.fixture(scope="module")
def prior(cluster, tmp_path_factory):
    file = tmp_path_factory.mktemp("prior") / "prior.json"
    settings = {name: SETTINGS[name] for name in ("cluster", "progress")}
    likeliest = raynas.make_prior(file, kept_cell, data="digits", probes=6, epochs=1, **settings)
    probes = raynas.load(file.with_name("prior-probes"))
    assert probes.confirmations["role"].to_pylist() == ["probe"] * 6
    file.unlink()  # as if it had been interrupted at the end
    again = raynas.make_prior(file, kept_cell, data="digits", probes=6, epochs=1, **settings)
    assert again == likeliest
    return str(file)


def test_map_pc_darts_on_two_ranks_resumes_and_reports(prior, tmp_path, monkeypatch):
    """Known fault 6: the ranks hold the same architecture parameters."""
    train, seen = Workers.train, []

    def spy(self, paths, together):
        report = train(self, paths, together)
        seen.append(ray.get([trainer.state.remote() for trainer in self.trainers]))
        return report

    monkeypatch.setattr(Workers, "train", spy)
    settings = SETTINGS | {"method": "map-pc-darts", "prior": prior, "darts.order": 2}
    settings["cluster.trainers"] = 2
    result = raynas.search(kept_cell, "digits", out=tmp_path / "a", **settings)
    [(_, first), (_, second)] = seen[-1]
    for name in ("mixing.logits", "mixing.beta", "mixing.edges"):
        np.testing.assert_equal(first[name], second[name])
    assert np.ptp(first["mixing.logits"]) > 0.1

    rows = result.confirmations.to_pylist()
    assert [row["role"] for row in rows] == ["supernet", "largest", "decoded", "random"]
    assert json.loads(rows[0]["architecture"]) == result.decoded[0][0]
    assert result.best.weights == "confirmed"
    assert Path(raynas.export(result, format="safetensors")).exists()
    page = (tmp_path / "a/report.html").read_text()
    assert page.count("cell.2-&gt;3, after each option of cell.0-&gt;2") == 2
    with pytest.raises(RaynasError, match="trains no supernet"):
        raynas.search_from(result, out=tmp_path / "c")

    def interrupt(self, paths, together):
        if ray.get(self.trainers[0].state.remote())[0] > 9:
            raise KeyboardInterrupt
        return train(self, paths, together)

    monkeypatch.setattr(Workers, "train", interrupt)
    monkeypatch.setattr("raynas.pipeline.stages.stage._CALL_SECONDS", 0)  # one step a call
    with pytest.raises(KeyboardInterrupt):
        raynas.search(kept_cell, "digits", out=tmp_path / "b", **settings)
    monkeypatch.undo()
    resumed = raynas.resume(tmp_path / "b", progress=False)
    assert (resumed.decoded, resumed.front) == (result.decoded, result.front)


def test_no_search_decodes_the_prior_and_trains_only_that(prior, tmp_path):
    settings = SETTINGS | {"method": "map-darts", "prior": prior, "confirm.trainings": 0}
    result = raynas.search(kept_cell, "digits", out=tmp_path, **settings, darts={"warmup": 1})
    assert result.run.manifest.step == 0
    assert [network.architecture for network in result.front] == [result.decoded[0][0]]


def test_pdnas_searches_the_darts_space_by_a_prior_and_retrains_a_genotype(cluster, tmp_path):
    space = build_supernet("darts", {"width": 2, "depth": 3}, SHAPE, 10, 0).space
    favourite = space.path(V1.architecture())
    (file := tmp_path / "p.json").write_bytes(Prior.of(space, [favourite], [1]).as_bytes())
    settings = SMALL | {"training": {"epochs": 1, "batch": 256}, "scale": {"width": 2, "depth": 3}}
    settings |= {"shrinking": {"stages": 1, "paths": 4}, "search": {"evaluations": 6}}
    result = raynas.search("darts", "digits", out=tmp_path / "a", prior=str(file), **settings)
    paths = [
        space.path(json.loads(text)) for text in result.evaluations["architecture"].to_pylist()
    ]
    assert (np.array(paths) == favourite)[:, np.array(favourite) >= 0].mean() > 0.5  # else 0.15
    assert Genotype.parse(result.best.genotype).architecture() == result.best.architecture
    retrained = raynas.retrain(result, repr(MAP), progress=False, training={"epochs": 1})
    assert retrained.best.architecture == MAP.architecture()


def test_the_default_method_does_not_collapse_on_nas_bench_201(cluster, tmp_path):
    """Known fault 10."""
    settings = SMALL | {"scale": {"width": 8, "depth": 1}, "objectives": ["accuracy"]}
    settings |= {"training": {"epochs": 4}, "confirm": {"trainings": 3, "epochs": 2, "random": 0}}
    result = raynas.search("nasbench201", "digits", out=tmp_path, **settings)
    space = result.supernet.space
    [live] = space.pruned(space.path(result.winner.architecture))
    assert sum("conv" in option for option in space.architecture(tuple(live)).values()) >= 2


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        (chain, {"method": "darts"}, "made of Cells, but '1' is a plain Choice"),
        (cells, {"method": "pc-darts", "darts.partial": 3}, "3 does not divide a cell's 4"),
        (cells, {"method": "darts", "prior": "p.json"}, "choose map-darts"),
        (cells, {"method": "map-darts", "prior": "missing.json"}, "cannot read the prior"),
        (cells, {"darts.order": 2}, "no effect on the method pdnas"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(space, changes, message, tmp_path):
    with pytest.raises(RaynasError, match=message):
        raynas.search(space, "digits", out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_a_second_order_search_learns_on_a_gpu(digits):
    relaxed, device = relax(cells, partial=2, transitions=True), torch.device("cuda")
    darts, settings = DartsSettings(order=2, partial=2), TrainingSettings(epochs=4)
    trainer = DartsTrainer(relaxed, digits.split(TRAIN), settings, 0, device, darts=darts)
    assert trainer.fit(1) > trainer.fit()
    assert np.ptp(relaxed.mixing.learned().marginals["cell.0->1"]) > 0.01


def test_streamed_images_give_the_same_second_order_search(digits, monkeypatch):
    streamed, states = load_dataset(DataSettings(source="digits", stream=True), 0), []
    loaders = mock.Mock(wraps=ordering.DataLoader)
    monkeypatch.setattr(ordering, "DataLoader", loaders)
    for dataset in (digits, streamed):
        torch.manual_seed(0)
        darts, settings = DartsSettings(order=2), TrainingSettings(epochs=1)
        trainer = DartsTrainer(relax(cells), dataset.split(TRAIN), settings, 0, CPU, darts=darts)
        trainer.fit_until(3)
        states.append(trainer.state())
    np.testing.assert_equal(*states)
    assert loaders.call_count == 2  # one for each half
