"""The parts of a network that stay in evaluation mode, or keep their weights, in training."""

from torch import nn

from raynas.private.torch import BatchNorm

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


def freeze_norms(network: nn.Module) -> None:
    """Make each batch norm keep its statistics from now on. Its scale and shift still learn."""
    for norm in network.modules():
        if isinstance(norm, BatchNorm):
            setattr(norm, _MARK, True)


def freeze_first(network: nn.Module, share: float) -> None:
    """Stop the first parameters from learning, up to this share of all of them."""
    left = share * sum(weight.numel() for weight in network.parameters())
    for weight in network.parameters():
        if (left := left - weight.numel()) < 0:
            return
        weight.requires_grad_(False)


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
