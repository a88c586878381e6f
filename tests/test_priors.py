"""Eq. 6, decoding, and the prior's file."""

import json
from itertools import combinations, product

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from toys import EDGE_OPTIONS, SHAPE, Tangle, cells, chain, draw, supernet_of

import raynas
from raynas import Cell, RaynasError, Supernet
from raynas.darts.mixing import Mixing
from raynas.inputs.spaces import build_supernet
from raynas.networks.blocks import classifier, conv_norm
from raynas.space.limits import Feasible, Limits
from raynas.space.priors import Prior, PriorSettings, dependency_graph
from raynas.space.probable import Probable
from raynas.space.space import as_paths
from raynas.tune import PDNASSearch


def kept_cell(channels, classes):
    """Node 3 keeps two of three inputs, and node 4 two of four."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            graph = nx.DiGraph((source, node) for node in (2, 3, 4) for source in range(node))
            options = {name: EDGE_OPTIONS[name] for name in ("conv", "pool")}
            self.cell = Cell(graph, options, key="cell", keep=2)

        def forward(self, x):
            return self.cell(x, x)

    return nn.Sequential(conv_norm(channels, 4, 3), Twice(), classifier(4, classes))


@pytest.fixture(scope="module")
def nb201():
    return build_supernet("nasbench201", {"width": 4, "depth": 1}, SHAPE, 10, 0).space


def shaken(space, **options):
    mixing = Mixing(space, **options)
    for parameter in mixing.parameters():
        nn.init.normal_(parameter)
    return mixing


def test_the_dependency_graphs_have_the_paper_s_sizes(nb201):
    darts = build_supernet("darts", {"width": 2, "depth": 3}, SHAPE, 10, 0).space
    for space, sizes in ((nb201, (3, 3, 4)), (darts, (16, 12, 32))):
        graph = dependency_graph(space)
        roots = sum(degree == 0 for _, degree in graph.in_degree)
        assert (roots, len(graph) - roots, len(graph.edges)) == sizes
    assert {len(states) for _, states in graph.nodes("states")} == {8}


def test_equation_6_by_hand():
    space = supernet_of(cells).space  # 0->1, 0->2, 1->2
    paths = [(1, 0, 1), (1, 1, 2), (2, 1, 2), (0, 0, 0)]
    prior = Prior.of(space, paths, [0.9, 0.8, 0.7, 0.1], PriorSettings(top=0.75, threshold=0))
    assert prior.marginals["cell.0->2"] == pytest.approx([1.5 / 3, 1.5 / 3, 0])
    [matrix] = prior.transitions["cell.1->2"].values()
    # No good path has a zero on 0->1, so that row is the edge's own distribution.
    np.testing.assert_allclose(matrix, [[0, 0.5, 0.5], [0, 0.6, 0.4], [0, 0, 1]])

    rule = PriorSettings(top=0.75, threshold=0.45, marginals=False)
    sparse = Prior.of(space, paths, [0.9, 0.8, 0.7, 0.1], rule)
    assert sparse.transitions["cell.1->2"]["cell.0->1"][1] == [0, 1, 0]
    assert sparse.marginals["cell.0->2"] == [1 / 3] * 3


def test_dropped_edges_count_as_none_and_do_not_crowd_out_the_others():
    space = supernet_of(kept_cell).space
    paths = draw(space, 400)
    prior = Prior.of(space, paths, np.arange(400), PriorSettings(top=1, threshold=0.3))
    assert prior.options["cell.0->4"] == ["conv", "pool", "none"]
    assert prior.marginals["cell.0->4"] == pytest.approx([0.25, 0.25, 0.5], abs=0.08)


def test_equation_4_is_the_fixed_point_of_equation_5(nb201):
    mixing = shaken(nb201, transitions=True)
    prior, rng = mixing.learned(), np.random.default_rng(0)
    p = {
        name: np.array(prior.marginals.get(name, rng.dirichlet([1] * 5))) for name in prior.options
    }
    for _ in range(200):
        for name, parents in prior.transitions.items():
            messages = [np.transpose(matrix) @ p[parent] for parent, matrix in parents.items()]
            p[name] = 0.7 * p[name] + 0.3 * np.dot(prior.beta[name], messages)
    expected = [p[mixing.graph.nodes[edge]["name"]] for edge in mixing.places]
    np.testing.assert_allclose(mixing.probabilities().detach(), expected, atol=1e-5)


def test_decoding_equals_brute_force(nb201):
    prior = shaken(nb201, transitions=True).learned()
    names = [choice.name for choice in nb201.choices]

    def probability(path):
        taken, total = dict(zip(names, path, strict=True)), 1
        for name, option in taken.items():
            if name in prior.marginals:
                total *= prior.marginals[name][option]
            else:
                odds = [t[taken[parent]][option] for parent, t in prior.transitions[name].items()]
                total *= np.dot(prior.beta[name], odds)
        return total

    ranked = sorted(product(range(5), repeat=6), key=probability, reverse=True)
    limit = np.median(nb201.costs(ranked[:50])[:, 0]) - 1
    within = [path for path in ranked[:3000] if nb201.costs(path)[0, 0] <= limit]
    for limits, expected in ((None, ranked), (Limits(macs=limit), within)):
        paths, probabilities = zip(*Probable(nb201, prior, limits).best(10), strict=True)
        assert list(paths) == expected[:10]
        assert probabilities == pytest.approx(list(map(probability, paths)), rel=1e-4)


def test_with_dropped_edges_draws_and_decoding_follow_one_distribution():
    space = supernet_of(kept_cell).space
    probable = Probable(space, shaken(space, transitions=True, edge_weights=True).learned())
    paths = draw(space, space.size)
    odds = dict(zip(paths, np.exp(probable.log_probability(paths)), strict=True))
    assert sum(odds.values()) == pytest.approx(1)
    best = probable.best(5)
    assert [path for path, _ in best] == sorted(odds, key=odds.get, reverse=True)[:5]
    drawn = as_paths(probable.sample(20_000, np.random.default_rng(0)))
    assert drawn.count(best[0][0]) / 20_000 == pytest.approx(best[0][1], rel=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_without_transitions_it_is_pc_darts_s_decoding(seed):
    torch.manual_seed(seed)
    space = supernet_of(kept_cell).space
    learned = shaken(space, edge_weights=True).learned()
    [(path, _)] = Probable(space, learned).best(1)
    expected = {}
    for node in (2, 3, 4):
        names = [f"cell.{source}->{node}" for source in range(node)]
        names.sort(key=lambda name: -learned.edge_weights[name] * max(learned.marginals[name][:2]))
        expected |= {n: ("conv", "pool")[np.argmax(learned.marginals[n][:2])] for n in names[:2]}
    assert {n: o for n, o in space.architecture(path).items() if "->" in n} == expected


@pytest.mark.parametrize("network", [chain, Tangle])
def test_any_space_gets_a_prior_whose_draws_keep_to_limits(network):
    space = supernet_of(network).space
    paths = draw(space, 60)
    prior = Prior.of(space, paths, space.costs(paths)[:, 0])
    limit = Feasible(space).smallest[0] + 1
    rng = np.random.default_rng(0)
    assert (
        space.costs(Probable(space, prior, Limits(macs=limit)).sample(50, rng))[:, 0].max() < limit
    )
    leaning = space.costs(Probable(space, prior).sample(200, rng))[:, 0].mean()
    assert leaning > 1.1 * space.costs(paths)[:, 0].mean()


@pytest.fixture
def table(nb201, tmp_path):
    """Cells in NAS-Bench-201's notation, which score by their number of 1x1 convolutions."""
    cells = [list(nb201.architecture(path).values()) for path in draw(nb201, 300)]
    texts = ["|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|".format(*cell) for cell in cells]
    scores = [cell.count("nor_conv_1x1") for cell in cells]
    pq.write_table(pa.table({"arch": texts, "accuracy": scores}), file := tmp_path / "t.parquet")
    return file


def test_a_prior_from_a_table_guides_the_tune_searcher(nb201, table, tmp_path):
    [(best, _), *_] = raynas.make_prior(
        file := tmp_path / "prior.json", table=table, rule={"top": 0.2}
    )
    assert list(best.values()).count("nor_conv_1x1") >= 4
    searcher = PDNASSearch(nb201, "accuracy", "max", prior=file, seed=0)
    first = searcher.suggest("a")["architecture"]
    assert list(first.values()).count("nor_conv_1x1") >= 4
    with pytest.raises(RaynasError, match="exists"):
        raynas.make_prior(file, table=table)
    with pytest.raises(RaynasError, match=r"no column 'acuracy'; did you mean 'accuracy'"):
        raynas.make_prior(tmp_path / "other.json", table=table, column="acuracy")
    with pytest.raises(RaynasError, match=r"does not fit --space: .* no choice 'cell\.0->1'"):
        raynas.make_prior(tmp_path / "other.json", "nasbench-macro", table=table)


def test_a_prior_for_another_space_names_the_mismatch(nb201):
    prior = Prior.of(nb201, draw(nb201, 20), range(20))
    with pytest.raises(RaynasError, match="another space: it has no choice '1'"):
        Probable(supernet_of(chain).space, prior)
    cell = Cell(nx.DiGraph(combinations(range(4), 2)), EDGE_OPTIONS, key="cell")
    other = Supernet(nn.Sequential(cell, classifier(1, 10)), SHAPE).space
    with pytest.raises(RaynasError, match=r"'cell\.0->1' has the options none, .* has zero, conv"):
        Probable(other, prior)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "prior format 2.*upgrade"),
        ({"marginals": {}}, "needs either marginals or transitions"),
        ({"marginals": {"cell.0->1": [1, 1, 1]}}, "3 numbers that sum to 1"),
        ({"beta": {"cell.1->2": [0.5, 0.5]}}, "a beta for each"),
    ],
)
def test_a_damaged_prior_is_refused(change, message):
    space = supernet_of(cells).space
    values = Prior.of(space, draw(space, 9), range(9)).model_dump() | change
    with pytest.raises(RaynasError, match=message):
        Prior.from_bytes(json.dumps(values).encode(), "p.json")


def test_a_stored_prior_of_format_1_keeps_its_meaning():
    content = b"""{"format": 1, "about": "", "options": {"cell.0->1": ["zero", "conv", "pool"],
    "cell.0->2": ["zero", "conv", "pool"], "cell.1->2": ["zero", "conv", "pool"]},
    "marginals": {"cell.0->1": [0, 0.75, 0.25], "cell.0->2": [1, 0, 0]},
    "transitions": {"cell.1->2": {"cell.0->1": [[1, 0, 0], [0, 0.2, 0.8], [0, 1, 0]]}}}"""
    best = Probable(supernet_of(cells).space, Prior.from_bytes(content, "p.json")).best(2)
    assert best == [((1, 0, 2), pytest.approx(0.6)), ((2, 0, 1), pytest.approx(0.25))]


def test_decoding_passes_over_zeros_that_would_cut_the_cell():
    space = supernet_of(cells).space
    learned = Mixing(space).learned()
    learned.marginals = {name: [0.9, 0.06, 0.04] for name in learned.marginals}
    assert Probable(space, learned).best(1)[0][0] == (0, 0, 0)
    assert Probable(space, learned, zeros=False).best(1) == [((1, 1, 1), pytest.approx(0.6**3))]
