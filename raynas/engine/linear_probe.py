"""Linear models on a pretrained network's features: to rank networks, and to start a classifier."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas.data.protocols import Split
from raynas.engine.speed import Speedups
from raynas.engine.wiring import Wiring
from raynas.networks.blocks import last_linear
from raynas.supernet.inputs import Example

_BLOCK = 16
_RIDGES = (0.1, 0.3, 1, 3, 10)  # beside features whose mean square is about 1
_PENALTY, _ITERATIONS = 0.15, 30  # of a classifier's weights, for each feature over each example


def features_of(network: nn.Module, examples: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the inputs of the network's last linear layer, and the examples' targets."""
    twin, features, targets = copy.deepcopy(network).eval(), [], []
    example = Example.of(next(examples.blocks(2, torch.device("cpu"))).inputs())
    speedups = Speedups(twin, device, inference=True, wiring=Wiring(twin, example))
    head = last_linear(twin)
    assert head
    head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float()))
    with torch.no_grad(), speedups.applied():
        for block in examples.blocks(_BLOCK, device):
            twin(block.inputs())
            targets.append(block.target)
    return torch.cat(features), torch.cat(targets)


def held_out_error(features: Tensor, targets: Tensor) -> float:
    """Return the share of the targets' variance that ridge regression leaves unexplained.

    Each example is left out in turn, which takes one decomposition for all of them.
    """
    x = _standardised(features)[0].double()
    y = (targets if targets.is_floating_point() else functional.one_hot(targets)).double()
    y = (y - y.mean(0)) / (y.std(0) + 1e-12 if targets.is_floating_point() else 1)
    values, vectors = torch.linalg.eigh(x @ x.T / x.shape[1])
    errors = []
    for ridge in _RIDGES:
        kept = values / (values + ridge)
        residuals = y - vectors @ (kept[:, None] * (vectors.T @ y))
        leverages = vectors.square() @ kept + 1 / len(y)
        errors.append((residuals / (1 - leverages[:, None])).square().sum().item())
    return min(errors) / (y.square().sum().item() + 1e-12)


def fit_head(head: nn.Linear, features: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
    """Fit a linear layer to a loss of its outputs.

    Fine-tuning then starts from small gradients, and spoils fewer of the pretrained features
    (Kumar et al., ICLR 2022).
    """
    x, mean, deviation = _standardised(features)
    weight = x.new_zeros(head.weight.shape, requires_grad=True)
    bias = x.new_zeros(len(weight), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def total() -> Tensor:
        optimiser.zero_grad()
        penalty = _PENALTY * x.shape[1] / len(x) * weight.square().sum()
        (value := loss(functional.linear(x, weight, bias)) + penalty).backward()
        return value.detach()

    optimiser.step(total)
    with torch.no_grad():
        head.weight.copy_(weight / deviation)
        head.bias.copy_(bias - (weight / deviation) @ mean)


def _standardised(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A feature that hardly varies is not scaled all the way up, since it is mostly noise."""
    mean, deviation = features.mean(0), features.std(0) + 0.3 * features.std() + 1e-12
    return (features - mean) / deviation, mean, deviation
