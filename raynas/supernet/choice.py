"""`Choice`: one of several modules."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from raynas.errors import RaynasError


class Choice(nn.Module):
    """Runs one of its options, which take the same input and give outputs of one shape.

        Choice(k3=nn.Conv2d(8, 8, 3, padding=1), skip=nn.Identity())

    A choice is named by its place in the network. Choices with one `key` are tied: they take the
    same option, each with its own weights. An option may hold further choices. Options whose
    names are not Python identifiers can be passed as a mapping.
    """

    def __init__(
        self,
        options: Mapping[str, nn.Module] | None = None,
        /,
        *,
        key: str | None = None,
        **named: nn.Module,
    ) -> None:
        super().__init__()
        if options is not None and not isinstance(options, Mapping):
            raise RaynasError("a Choice's options need names, as in Choice(small=..., large=...)")
        named = {str(name): option for name, option in {**(options or {}), **named}.items()}
        if not named:
            raise RaynasError("a Choice needs at least one option")
        for name, option in named.items():
            if not isinstance(option, nn.Module):
                raise RaynasError(f"option {name!r} of a Choice is {option!r}, not an nn.Module")
        self.key = key
        self.names = tuple(named)
        self.options = nn.ModuleList(named.values())
        self.active = 0

    @property
    def chosen(self) -> nn.Module:
        return self.options[self.active]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.chosen(*args, **kwargs)

    def extra_repr(self) -> str:
        return ", ".join(self.names) + (f", key={self.key!r}" if self.key else "")
