"""SGD and Adam, which leave alone the weights that have no gradient, and whose state is arrays."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from raynas.schema import Section

MOMENTUM, SQUARES, STEPS = BUFFERS = ("momentum:", "squares:", "steps:")


class OptimiserSettings(Section):
    optimiser: Literal["sgd", "adam"] = "sgd"
    """`sgd` or `adam`."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    nesterov: bool = True
    """Whether SGD's is Nesterov's."""
    weight_decay: NonNegativeFloat = 5e-4
    """Applied only to the weights that a step uses."""
    decay_vectors: bool = True
    """Whether biases and batch norms decay too."""
    clip: PositiveFloat | None = 5.0
    """The largest norm of a step's gradient."""


class Optimiser:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimiserSettings) -> None:
        self.parameters, self._settings = dict(parameters), settings
        # Fused SGD cannot mix weights that have momentum with weights that have none yet.
        self.buffers = {
            kind + name: weight.new_zeros(()) if kind == STEPS else torch.zeros_like(weight)
            for kind in (BUFFERS if settings.optimiser == "adam" else [MOMENTUM])
            for name, weight in parameters.items()
        }

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {n: p.grad for n, p in self.parameters.items() if p.grad is not None}
        for name in gradients:
            self.parameters[name].grad = None
        return gradients

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], rate: float) -> Tensor:
        """Update the weights, unless a gradient is NaN or infinite. Return the gradients' norm."""
        settings, norm = self._settings, nn.utils.get_total_norm(gradients.values())
        by_decay = defaultdict(list)
        for name, gradient in gradients.items():
            decays = settings.decay_vectors or gradient.ndim > 1
            by_decay[settings.weight_decay * decays].append(name)
        for decay, names in by_decay.items():
            self._update(names, [gradients[name] for name in names], norm, rate, decay)
        return norm

    def _update(
        self,
        names: list[str],
        gradients: list[Tensor],
        norm: Tensor,
        rate: float,
        decay: float,
    ) -> None:
        def buffers(kind: str) -> list[Any]:
            return [self.buffers[kind + name] for name in names]

        settings, weights = self._settings, list[Tensor](map(self.parameters.__getitem__, names))
        common: dict[str, Any] = {"lr": rate, "weight_decay": decay, "maximize": False}
        # The fused kernels clip and skip by themselves, so the host need not wait for the norm.
        common |= {"fused": True, "found_inf": (~norm.isfinite()).float()}
        common["grad_scale"] = (norm / settings.clip).clamp(min=1) if settings.clip else None
        if settings.optimiser == "sgd":
            common |= {"momentum": settings.momentum, "nesterov": settings.nesterov}
            sgd(weights, gradients, buffers(MOMENTUM), dampening=0.0, **common)
        else:
            common |= {"beta1": settings.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adam(
                weights,
                gradients,
                buffers(MOMENTUM),
                buffers(SQUARES),
                [],
                buffers(STEPS),
                **common,
            )
