"""Small convolutional blocks, for the built-in spaces and for users' own."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.supernet.choice import Choice

Activation = Callable[..., nn.Module]  # such as nn.ReLU; it is given inplace=True

_SMALLEST_MAP = 4


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


def conv_norm_relu(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = nn.ReLU,
) -> nn.Sequential:
    return conv_norm(inputs, outputs, kernel, stride, groups).append(activation(inplace=True))


def relu_conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), *conv_norm(inputs, outputs, kernel, stride))


def classifier(inputs: int, classes: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def last_linear(network: nn.Module) -> nn.Linear | None:
    return next((m for m in reversed(list(network.modules())) if isinstance(m, nn.Linear)), None)


class Bypassed(nn.Module):
    """A stand-in that holds a layer's weights under their names, and does not apply them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, weight in layer.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)


def without_classifier(network: nn.Module, classes: int) -> nn.Module:
    """Change the network to give embeddings, and return it.

    They are the input of its last linear layer with an output for each class, if it has one.
    """
    linears, _ = _classifiers(network, classes)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if child in linears:
                setattr(parent, name, Bypassed(child))
    return network


def _classifiers(module: nn.Module, classes: int) -> tuple[list[nn.Module], bool]:
    """Return each path's classifier within the module, and whether every path has one there."""
    if isinstance(module, nn.Linear) and module.out_features == classes:
        return [module], True
    if isinstance(module, Choice):
        found = [_classifiers(option, classes) for option in module.options]
        return [x for linears, _ in found for x in linears], all(every for _, every in found)
    later: list[nn.Module] = []
    for child in reversed(list(module.children())):
        linears, every = _classifiers(child, classes)
        if linears and later:
            raise RaynasError(
                "which linear layer is the classifier depends on a later Choice, so the network "
                "has no one embedding to match; give every option of that Choice a classifier"
            )
        if every:
            return linears, True
        later = later or linears
    return later, False


def without_affine(module: nn.Module) -> nn.Module:
    """Remove the scale and shift from the module's batch norms, and return it."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.affine, norm.weight, norm.bias = False, None, None  # type: ignore[assignment]
    return module


def strides_for(image_size: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the strides, with the first ones set to 1 until the last map is 4x4 or larger."""
    side = min(image_size)
    kept = []
    for stride in reversed(strides):
        kept.append(stride if side >= _SMALLEST_MAP * stride else 1)
        side //= kept[-1]
    return kept[::-1]


def scaled(widths: Sequence[int], factor: float) -> list[int]:
    """Return the widths times the factor, each rounded to a multiple of 4."""
    return [max(round(width * factor / 4), 1) * 4 for width in widths]


class ChannelSplit(nn.Module):
    """A split into the even channels and the odd ones."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Along the last axis, so that the gradient stays channels-last.
        even, odd = x.movedim(1, -1).unflatten(-1, (-1, 2)).unbind(-1)
        return even.movedim(-1, 1), odd.contiguous().movedim(-1, 1)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate, which `layers` compute from the channels' means."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class MBConv(nn.Module):
    """MobileNetV2's inverted bottleneck. It adds its input where the shapes allow."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        expansion: float = 3,
        stride: int = 1,
        activation: Activation = nn.ReLU,
        excite: bool | nn.Module = False,
    ) -> None:
        super().__init__()
        hidden = round(inputs * expansion)
        self.residual = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *conv_norm_relu(inputs, hidden, 1, activation=activation),
            *conv_norm_relu(hidden, hidden, kernel, stride, hidden, activation),
        )
        if isinstance(excite, nn.Module):
            self.layers.append(excite)
        elif excite:
            squeeze = nn.Conv2d(hidden, hidden // 4, 1)
            expand = nn.Conv2d(hidden // 4, hidden, 1)
            self.layers.append(SqueezeExcite(squeeze, activation(), expand, nn.Hardsigmoid()))
        self.layers.extend(conv_norm(hidden, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)
