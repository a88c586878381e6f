"""Models from one-hot paths [paths, choices, options] to logits: an MLP, or a GCN for cells."""

import torch
from torch import Tensor, nn

from raynas.space.cell_graph import CellChoices
from raynas.space.space import Space

HIDDEN = 64


def build_model(space: Space) -> nn.Module:
    if space.cells:
        return GCN(space)
    return nn.Sequential(nn.Flatten(), *_head(len(space.choices) * int(space.sizes.max())))


def _head(features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1), nn.Flatten(0)
    )


class GraphConvolution(nn.Module):
    """A layer that mixes an edge's features with the means of the edges before and after it."""

    neighbours: Tensor

    def __init__(self, adjacency: Tensor, inputs: int, outputs: int) -> None:
        super().__init__()
        directions = torch.stack([torch.eye(len(adjacency)), adjacency.T, adjacency])
        self.register_buffer(
            "neighbours", directions / directions.sum(2, keepdim=True).clamp(min=1)
        )
        self.linear = nn.Linear(3 * inputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        mixed = torch.einsum("dij,pjf->pidf", self.neighbours, features)
        return self.linear(mixed.flatten(2)).relu()


class GCN(nn.Module):
    """Graph convolutions over each cell's edges; choices outside cells join as one-hot codes."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        options = int(space.sizes.max())
        width = HIDDEN // 4
        self.edges = [list(cell.choices) for cell in space.cells]
        self.others = sorted(set(range(len(space.choices))).difference(*self.edges))
        self.cells = nn.ModuleList(self._convolutions(cell, options, width) for cell in space.cells)
        self.head = _head(sum(map(len, self.edges)) * width + len(self.others) * options)

    @staticmethod
    def _convolutions(cell: CellChoices, options: int, width: int) -> nn.Sequential:
        adjacency = torch.tensor(cell.graph.edge_adjacency(), dtype=torch.float32)
        return nn.Sequential(
            GraphConvolution(adjacency, options, width), GraphConvolution(adjacency, width, width)
        )

    def forward(self, codes: Tensor) -> Tensor:
        parts = [cell(codes[:, edges]) for cell, edges in zip(self.cells, self.edges, strict=True)]
        parts.append(codes[:, self.others])
        return self.head(torch.cat([part.flatten(1) for part in parts], 1))
