"""What a user would do in place of a search: one network, in plain PyTorch, until the time is up.

    python benchmarks/outcome_peers.py GIVEN KEPT --model mobilenetv3_small_100.lamb_in1k --side 128

It prints a row of JSON for each network. The time counts from the start of the process, and every
given image is trained on: the model, the size and the rates were chosen beforehand, for free.
"""

import time

BEGAN = time.monotonic()

# ruff: noqa: E402
import argparse
import ctypes
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional


def read(folder, side):
    """Return uint8 [images, channels, side, side], or smaller if they are, and the labels."""
    files = sorted(Path(folder).glob("*/*"))
    images = [Image.open(file) for file in files]
    side = min(side, int(np.median([min(image.size) for image in images])))
    pixels = [np.atleast_3d(ImageOps.fit(image, (side, side), Image.BILINEAR)) for image in images]
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    return torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2), torch.tensor(labels)


def as_input(pixels, side):
    images = (pixels.float() / 255 - 0.45) / 0.226
    return (
        images if images.shape[2] == side else functional.interpolate(images, side, mode="bilinear")
    )


def augmented(pixels, flip):
    reach, side = pixels.shape[2] // 10, pixels.shape[2]
    padded = functional.pad(pixels, [reach] * 4, mode="replicate")
    places = torch.randint(2 * reach + 1, (len(pixels), 2)).tolist()
    crops = [x[:, a : a + side, b : b + side] for x, (a, b) in zip(padded, places, strict=True)]
    crops = [x.flip(2) if flip and torch.rand(()) < 0.5 else x for x in crops]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def outputs(network, pixels, side):
    return torch.cat([network.eval()(as_input(some, side)) for some in pixels.split(16)])


def train(network, optimisers, data, side, deadline, batch, flip, ramp, frozen_norms=False):
    (pixels, labels), began = data, time.monotonic()
    groups = [(group, group["lr"]) for x in optimisers for group in x.param_groups]
    network.train(not frozen_norms)
    while True:
        for rows in torch.randperm(len(labels)).split(batch)[:-1]:
            if (done := (time.monotonic() - began) / (deadline - began)) >= 1:
                return
            for group, rate in groups:
                group["lr"] = rate * min(done / ramp, (1 - done) / (1 - ramp))
            logits = network(as_input(augmented(pixels[rows], flip), side))
            functional.cross_entropy(logits, labels[rows], label_smoothing=0.1).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5, foreach=True)
            for optimiser in optimisers:
                optimiser.step()
            network.zero_grad()


def stock(args, data, deadline):
    """`usual` trains every layer with AdamW. `best` is raynas's recipe for photographs."""
    import timm
    from sklearn.linear_model import LogisticRegression

    (pixels, labels), side = data, args.side
    sizes = {"in_chans": pixels.shape[1], "num_classes": int(labels.max()) + 1}
    network = timm.create_model(args.model, pretrained=True, **sizes)
    network.to(memory_format=torch.channels_last)
    head, weights = network.get_classifier(), list(network.parameters())
    nn.init.normal_(head.weight, std=0.01)
    groups = [{"params": weights, "lr": args.rate or 5e-4}]
    if args.recipe == "best":
        features, rows = [], torch.randperm(len(labels))[:1024]
        with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            outputs(network, pixels[rows], side)
        x = torch.cat(features)
        mean, deviation = x.mean(0), x.std(0) + 0.3 * x.std()
        fit = LogisticRegression(C=3 / x.shape[1]).fit((x - mean) / deviation, labels[rows])
        head.weight.data = torch.tensor(fit.coef_).float() / deviation
        head.bias.data = torch.tensor(fit.intercept_).float() - head.weight.data @ mean
        counts = np.cumsum([weight.numel() for weight in weights])
        for weight in weights[: np.searchsorted(counts, 0.02 * counts[-1])]:
            weight.requires_grad_(False)
        scales = [10 * x.square().mean().sqrt().item() if x.ndim > 1 else 1 for x in weights]
        rates = [(args.rate or 3e-4) * scale for scale in scales]
        groups = [{"params": [x], "lr": rate} for x, rate in zip(weights, rates, strict=True)]
    optimiser = torch.optim.AdamW(groups, fused=True)
    train(network, [optimiser], data, side, deadline, 32, args.flip, 0.05, args.recipe == "best")
    return network, side


class Muon(torch.optim.Optimizer):
    """torch's own takes only linear layers."""

    def __init__(self, weights, rate):
        super().__init__(weights, {"lr": rate})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            x = weight.grad.lerp(momentum.lerp_(weight.grad, 0.3), 0.7).flatten(1)
            x = x / (x.norm() + 1e-12)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            step = 0.32 * x.shape[1] ** 0.5 * x.view(weight.shape) + 0.1 * weight
            weight.sub_(step, alpha=group["lr"])


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def resnet(args, data, deadline, macs):
    """The widest ResNet that fits. `usual` trains it with SGD, and `best` with Muon."""
    (pixels, labels), side = data, data[0].shape[2]

    def build(width):
        layers, inputs, stride = [], pixels.shape[1], 2 if side > 48 else 1
        for stage, n in enumerate([width, 2 * width, 4 * width]):
            reach = 1 if stage else stride
            layers += [nn.Conv2d(inputs, n, 2 * reach + 1, reach, reach, bias=False)]
            layers += [nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(n), nn.ReLU(True)]
            first, second = (nn.Conv2d(n, n, 3, 1, 1, bias=False) for _ in range(2))
            norms = nn.BatchNorm2d(n), nn.BatchNorm2d(n)
            layers += [Residual(first, norms[0], nn.ReLU(True), second, norms[1])] * (stage > 0)
            inputs = n
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, int(labels.max()) + 1)
        return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)

    width = 4
    while macs_of(build(width + 4), pixels, side) <= macs:
        width += 4
    network = build(width)
    weights = list(network.parameters())
    optimisers = [torch.optim.SGD(weights, args.rate or 0.2, 0.9, weight_decay=1e-3, nesterov=True)]
    if args.recipe == "best":
        dense = {x: x.ndim == 4 and x.shape[1] > 3 for x in weights}
        others = [
            {"params": [x], "weight_decay": 0.1 * (x.ndim > 1)} for x in dense if not dense[x]
        ]
        optimisers = [
            Muon([x for x in dense if dense[x]], args.rate or 0.01),
            torch.optim.AdamW(others, args.rate or 0.01, (0.7, 0.999), fused=True),
        ]
    train(network, optimisers, data, side, deadline, 64, args.flip, 0.15)
    return network, side


def macs_of(network, pixels, side):
    counts = []

    def count(layer, _, output):
        counts.append(output.numel() * layer.weight[0].numel())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    outputs(network, pixels[:1], side)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("given")
    parser.add_argument("kept")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--model", help="one of timm's; default: a ResNet from scratch")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--macs", type=float, nargs="*", default=[20e6], help="of each ResNet")
    parser.add_argument("--recipe", choices=["usual", "best"], default="best")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--flip", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    for option, value in ((-4, 0), (-1, -1)):  # glibc keeps freed memory, as in raynas's actors
        ctypes.CDLL(None).mallopt(option, value)
    data, end, trained = read(args.given, args.side), BEGAN + args.seconds, []
    for place, macs in enumerate(args.macs):
        deadline = (now := time.monotonic()) + (end - now) / (len(args.macs) - place)
        trained.append(stock(args, data, end) if args.model else resnet(args, data, deadline, macs))
    seconds, (pixels, labels) = time.monotonic() - BEGAN, read(args.kept, args.side)
    for network, side in trained:
        accuracy = (outputs(network, pixels, side).argmax(1) == labels).float().mean().item()
        row = {"accuracy": accuracy, "macs": macs_of(network, pixels, side), "seconds": seconds}
        print(json.dumps(row))


if __name__ == "__main__":
    main()
