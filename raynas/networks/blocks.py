"""Small convolutional blocks, for the built-in spaces and for users' own."""

from torch import Tensor, nn


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


def conv_norm_relu(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return conv_norm(inputs, outputs, kernel, stride, groups).append(nn.ReLU(inplace=True))


def relu_conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), *conv_norm(inputs, outputs, kernel, stride))


def classifier(inputs: int, classes: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class MBConv(nn.Module):
    """MobileNetV2's inverted bottleneck. It adds its input where the shapes allow."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, expansion: int = 3, stride: int = 1
    ) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.residual = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *conv_norm_relu(inputs, hidden, 1),
            *conv_norm_relu(hidden, hidden, kernel, stride, groups=hidden),
            *conv_norm(hidden, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)
