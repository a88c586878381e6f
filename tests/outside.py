"""A task and a searcher as a user would write them, with raynas's public names alone."""

import numpy as np
import torch
from torch import nn

import raynas


def pinball_task(quantile=0.9):
    """Quantile regression, judged by how far the share of targets below the output is off."""

    def loss(output, target):
        error = target - output
        return torch.maximum(quantile * error, (quantile - 1) * error).mean()

    def miscalibration(output, target):
        return abs((target <= output).float().mean() - quantile)

    return raynas.Task(loss=loss, metric=miscalibration, mode="min")


class HillClimbing:
    """Edits the best path so far, and takes random ones when no edit is new."""

    def __init__(self, problem):
        self.problem, self.results = problem, {}

    def ask(self, count):
        feasible, rng = self.problem.feasible, self.problem.rng
        edits = []
        if self.results:
            best = min(self.results, key=self.results.get)
            mutated = self.problem.space.mutate(np.array([best] * count), rng)
            edits = feasible.new_among(mutated, self.results)
        return edits or feasible.unseen(count, rng, self.results)

    def tell(self, paths, objectives):
        self.results.update(zip(paths, objectives[:, 0], strict=True))


def tabular(features=4):
    def layer():
        wide = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        narrow = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())
        return raynas.Choice(wide=wide, narrow=narrow, skip=nn.Identity())

    return nn.Sequential(nn.Linear(features, 16), layer(), layer(), layer(), nn.Linear(16, 1))
