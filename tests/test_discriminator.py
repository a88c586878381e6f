import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from toys import Tangle, additive_space, cells, draw, supernet_of

from raynas.discriminator.discriminator import (
    Discriminator,
    DiscriminatorSettings,
    discriminator_loss,
    self_training_loss,
)
from raynas.discriminator.labels import label_paths
from raynas.discriminator.models import GCN, GraphConvolution
from raynas.space.shrunk import Shrunk


def discriminator_of(space, **settings):
    return Discriminator(space, DiscriminatorSettings(**settings), np.random.default_rng(0))


def test_eq3_and_eq4_the_best_ratio_is_good_and_the_loss_breaks_ties():
    accuracy, loss = np.array([0.5, 0.9, 0.7, 0.7, 0.1]), np.array([1, 1, 2.0, 1.5, 1])
    assert label_paths(accuracy, loss, np.arange(5), 0.4, 1).tolist() == [0, 1, 0, 1, 0]


def test_bands_keep_the_cheap_end():
    accuracy, cost = np.array([0.1, 0.2, 0.8, 0.9]), np.array([1, 2, 30, 40])
    assert label_paths(accuracy, accuracy, cost, 0.5, 2).tolist() == [0, 1, 0, 1]
    assert label_paths(accuracy, accuracy, cost * 0, 0.5, 2).tolist() == [0, 0, 1, 1]


def test_eq5_and_eq6_only_positive_scores_are_in_the_shrunk_space():
    scores = {(0,): -2, (1,): 0.0, (2,): 0.1, (3,): -1, (4,): 3}
    shrunk, rng = Shrunk(lambda paths: [scores[p] for p in paths]), np.random.default_rng(0)
    assert set(shrunk.pick([list(scores)], 2, rng)) == {(2,), (4,)}
    assert set(shrunk.pick([list(scores)], 4, rng)) == {(2,), (4,), (1,), (3,)}  # too few pass


def test_eq9_the_mixture_by_hand():
    rng, count = np.random.default_rng(0), 40_000
    batches = ([(o,) for o in rng.integers(4, size=count).tolist()] for _ in range(9))
    picks = Shrunk(lambda paths: 1.5 - np.ravel(paths), 0.2).pick(batches, count, rng)
    shares = [Counter(picks)[o,] / count for o in range(4)]
    good, weak = 0.8 / 2 + 0.2 / 4, 0.2 / 4
    assert shares == pytest.approx([good, good, weak, weak], abs=0.006)
    assert np.mean(picks[:4000]) == pytest.approx(np.mean(picks), abs=0.05)  # spread over a stage


def test_eq8_and_eq10_the_loss_by_hand():
    scores = torch.tensor([math.log(3), 0, -math.log(4)])  # probabilities 3/4, 1/2 and 1/5
    good = torch.tensor([True, False, False])
    entropy = -(math.log(3 / 4) + math.log(1 / 2) + math.log(4 / 5)) / 3
    pairs = math.log(3 / (3 + 1)) + math.log(3 / (3 + 1 / 4))
    expected = entropy - 0.7 / (1 / 3 * 2 / 3 * 3**2) * pairs
    assert discriminator_loss(scores, good, 0.7).item() == pytest.approx(expected)


def test_eq11_by_hand():
    assert self_training_loss(torch.tensor(2.0), torch.tensor(6.0), 0.75) == 3


def test_neighbours_take_their_source_s_label_only_where_the_predictions_agree():
    discriminator = discriminator_of(additive_space([[(0, 0)] * 2] * 3), neighbours=40)
    discriminator.scores = lambda paths: paths[:, 0] - 0.5
    neighbours, labels = discriminator.augment(
        np.array([[0, 0, 0], [1, 1, 1]]), np.array([False, True])
    )
    assert set(zip(map(tuple, neighbours.tolist()), labels.tolist(), strict=True)) == {
        ((0, 1, 0), False),
        ((0, 0, 1), False),
        ((1, 0, 1), True),
        ((1, 1, 0), True),
    }


def test_a_graph_convolution_by_hand():
    [cell] = supernet_of(cells).space.cells  # edges 0->1, 0->2, 1->2: only the first feeds the last
    layer = GraphConvolution(torch.tensor(cell.graph.edge_adjacency()).float(), 1, 1)
    layer.linear.load_state_dict({"weight": torch.tensor([[1.0, 10, 100]]), "bias": torch.zeros(1)})
    assert layer(torch.tensor([[[1.0], [2], [3]]])).flatten().tolist() == [301, 2, 13]


def test_an_mlp_generalises_on_a_chain():
    space = additive_space([[(0, 0)] * 3] * 8)
    paths = np.array(list(product(range(3), repeat=8)))
    worth = np.random.default_rng(0).normal(size=(8, 3))[np.arange(8), paths].sum(1)
    good, known = worth > np.median(worth), np.random.default_rng(0).choice(len(paths), 200)
    discriminator = discriminator_of(space)
    discriminator.fit(paths[known], good[known])
    assert ((discriminator.scores(paths) > 0) == good).mean() > 0.88


def test_a_gcn_generalises_on_a_cell_among_other_choices():
    space = supernet_of(Tangle).space
    paths = space.rows(draw(space, 800))
    good = space.costs(paths)[:, 0] > np.median(space.costs(paths)[:, 0])
    discriminator = discriminator_of(space)
    discriminator.fit(paths[:200], good[:200])
    assert isinstance(discriminator.model, GCN)
    assert ((discriminator.scores(paths[200:]) > 0) == good[200:]).mean() > 0.88
