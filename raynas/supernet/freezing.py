"""The parts of a network that its author put in evaluation mode, and that stay so in training."""

from torch import nn

_MARK = "raynas_frozen"


def mark_frozen(network: nn.Module) -> nn.Module:
    """Mark the frozen parts of a newly built network, and return it in training mode.

    A part is frozen if it is in evaluation mode while the network is not, or if it refuses to leave
    that mode. In a network that is in evaluation mode as a whole, so is a part that learns nothing.
    """
    frozen = [
        part
        for part in network.modules()
        if not part.training and (network.training or _learns_nothing(part))
    ]
    network.train()
    for part in [*frozen, *(part for part in network.modules() if not part.training)]:
        setattr(part, _MARK, True)
    return set_training(network)


def is_frozen(module: nn.Module) -> bool:
    return _MARK in vars(module)


def set_training(network: nn.Module) -> nn.Module:
    """Return the network in training mode, but for its frozen parts."""
    for part in network.train().modules():
        if is_frozen(part):
            part.training = False
    return network


def _learns_nothing(part: nn.Module) -> bool:
    weights = list(part.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights)
