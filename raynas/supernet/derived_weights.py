"""Layers that compute a weight from others, as with `weight_norm`, made fit to copy and pickle.

torch's hooks leave the computed weight on the layer, where `deepcopy` refuses it once it has a
gradient, and torch's parametrizations refuse to be pickled. Here both become a plain property.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from raynas.private.torch import forward_pre_hooks, pruned_name, recurrent_state, tree_leaves


def derive_weights_on_access(network: nn.Module) -> None:
    """Change such layers in place. Their outputs and their `state_dict` stay the same."""
    for layer in network.modules():
        kind, members = type(layer), dict[str, Any]()
        if parametrize.is_parametrized(layer):
            kind = parametrize.type_before_parametrizations(layer)
            members = {n: p for n, p in vars(type(layer)).items() if isinstance(p, property)}
            for name in dict(layer.get_submodule("parametrizations").named_children()):
                members[name] = property(partial(_parametrized, name), partial(_assign, name))
        for key, hook in list(forward_pre_hooks(layer).items()):
            if derived := _derived_by(hook):
                name, compute = derived
                members[name] = property(compute)
                del forward_pre_hooks(layer)[key], vars(layer)[name]
        if members:
            if isinstance(layer, nn.RNNBase):
                members["__getstate__"] = recurrent_state
            members["__module__"] = kind.__module__  # which tells whose code must travel with it
            layer.__class__ = type(f"Parametrized{kind.__name__}", (kind,), members)


def copy_network(network: nn.Module) -> nn.Module:
    """Return a deep copy of a network as its author built it, which may hold computed weights."""
    held = tree_leaves([list(vars(layer).values()) for layer in network.modules()])
    computed = [x for x in held if isinstance(x, Tensor) and not x.is_leaf]
    return copy.deepcopy(network, {id(x): x.detach().clone() for x in computed})


def _derived_by(hook: object) -> tuple[str, Callable[[nn.Module], Tensor]] | None:
    """Return the name of the weight that a hook computes, and how it does so."""
    if isinstance(hook, WeightNorm):
        return hook.name, hook.compute_weight
    if isinstance(hook, SpectralNorm):
        return hook.name, partial(_spectral, hook)
    if isinstance(hook, BasePruningMethod):
        return pruned_name(hook), hook.apply_mask
    return None


def _spectral(hook: SpectralNorm, layer: nn.Module) -> Tensor:
    return hook.compute_weight(layer, do_power_iteration=layer.training)


def _parametrized(name: str, layer: Any) -> Tensor:
    return layer.parametrizations[name]()


def _assign(name: str, layer: Any, value: Tensor) -> None:
    layer.parametrizations[name].right_inverse(value)
