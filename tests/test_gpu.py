"""A GPU against the CPU, and whole searches on it. Other files mark single tests with `gpu`."""

import copy

import numpy as np
import pytest
import timm
import torch
from families import SmallResNet, awake
from torch import nn
from toys import SMALL, chain, draw

import raynas
from raynas.data.images import Images
from raynas.engine.device import without_tf32
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.inputs.spaces import build_supernet

pytestmark = pytest.mark.gpu
CPU, CUDA, SHAPE = torch.device("cpu"), torch.device("cuda"), (3, 32, 32)
SCALES = {
    "nasbench201": {"depth": 1},
    "darts": {"width": 8, "depth": 3},
    "shufflenetv2+": {"multiplier": 0.25},
    "mobilenetv2+": {"multiplier": 0.25},
}
MODELS = {
    "resnet18": {},
    "mobilenetv3_small_100": {},
    "convnext_atto": {},
    "vit_tiny_patch16_224": {"img_size": 32, "depth": 2},
}


def supernet_named(name):
    if name in SCALES:
        return build_supernet(name, SCALES[name], SHAPE, 10, 0)
    example = torch.rand(2, *SHAPE)
    model = awake(timm.create_model(name, num_classes=10, **MODELS[name]), example)
    return raynas.Supernet(raynas.elastic(model, example, resolution=False), SHAPE)


def outputs_and_gradients(supernet, paths, device):
    rng = np.random.default_rng(0)
    images = Images(rng.integers(0, 256, (32, 32, 32, 3), np.uint8), rng.integers(0, 10, 32))
    scorer = Scorer(supernet, images, images, ScoringSettings(precision="fp32"), device)
    settings = TrainingSettings(precision="fp32", batch=32, learning_rate=1e-9, weight_decay=0)
    (trainer := Trainer(copy.deepcopy(supernet), images, settings, 0, device)).train(paths)
    momentum = [x.ravel() for name, x in trainer.state().items() if name.startswith("momentum:")]
    return np.array([scorer.outputs(p).numpy(force=True) for p in paths]), np.concatenate(momentum)


@pytest.mark.parametrize("name", SCALES | MODELS)
def test_outputs_and_gradients_are_the_cpu_s(name):
    supernet = supernet_named(name)
    for module in supernet.modules():
        if isinstance(module, nn.Dropout):  # the devices draw different numbers
            module.p = 0
    paths = draw(supernet.space, 4)
    with without_tf32():
        found, expected = (outputs_and_gradients(supernet, paths, d) for d in (CUDA, CPU))
    for ours, theirs, tolerance in zip(found, expected, (1e-3, 0.03), strict=True):
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def test_a_whole_search_runs(tmp_path):
    settings = SMALL | {"cluster": {"device": "cuda"}, "scoring": {"graphs": True}}
    result = raynas.search(chain, "digits", out=tmp_path, **settings)
    assert result.settings.cluster.device == "cuda" and result.test_accuracy > 0.8


def test_a_search_inside_a_model_runs(tmp_path):
    space = raynas.elastic(SmallResNet(), torch.rand(2, 1, 8, 8), resolution=False)
    settings = {"limits": {"macs": "60%"}, "elastic": {"budgets": 2}, "cluster": {"device": "cuda"}}
    result = raynas.search(space, "digits", out=tmp_path, **settings)
    assert result.best.weights == "fine-tuned" and result.test_accuracy > 0.8
