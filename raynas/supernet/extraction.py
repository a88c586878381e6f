"""Copying the selected path out of a network."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from raynas.supernet.dim import region
from raynas.supernet.slicing import compact, cuts_in, make_plain, slicing_of

Copy = Callable[[nn.Module], nn.Module]


class _Removed(nn.Module):
    """Marks a skipped block that has to leave its list."""


def copier(
    root: nn.Module,
    twins: Mapping[nn.Module, nn.Module],
    special: Callable[[nn.Module, Copy], nn.Module | None] = lambda module, fixed: None,
) -> Copy:
    """Return a function that copies parts of `root` at their present sizes, as plain modules.

    Args:
        twins: For each module, the one whose weights and mode its copy gets.
        special: Gives what stands in for a module, such as a choice, or None.
    """
    copies: dict[int, Any] = {}  # deepcopy's memo: whatever is in it stands in for the original
    cuts = cuts_in(root)

    def fixed(module: nn.Module) -> nn.Module:
        if id(module) not in copies:
            made = special(module, fixed)
            copies[id(module)] = plain(module) if made is None else made
        return copies[id(module)]

    def plain(module: nn.Module) -> nn.Module:
        twin, slicing = twins[module], slicing_of(module)
        if slicing and slicing.switch and not slicing.switch.value:
            return nn.Identity().train(twin.training) if slicing.stand_in else _Removed()
        for child in module.children():
            fixed(child)
        for own, source in zip(_own_tensors(module), _own_tensors(twin), strict=True):
            if own not in cuts:
                copies[id(own)] = copy.deepcopy(source, copies)
            elif id(own) not in copies:
                part = compact(source, region(cuts[own], source))
                is_weight = isinstance(own, nn.Parameter)
                copies[id(own)] = nn.Parameter(part, source.requires_grad) if is_weight else part
        if slicing:
            copies[id(slicing)] = None
        made = copy.deepcopy(module, copies)
        make_plain(made, module)
        made.training = twin.training
        if isinstance(made, nn.ModuleList):
            for index in reversed([i for i, x in enumerate(made) if isinstance(x, _Removed)]):
                del made[index]
        return made

    return fixed


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
