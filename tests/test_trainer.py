import numpy as np
import pytest
import torch
from torch import nn
from toys import Tangle, Viewing, cells, chain, draw, supernet_of

from raynas import Choice, RaynasError, Supernet
from raynas.data.augmentation import Augmentation, as_input
from raynas.data.batches import ImageBatches
from raynas.data.images import Images
from raynas.data.splits import TEST, TRAIN
from raynas.engine.optimiser import Optimiser, OptimiserSettings
from raynas.engine.trainer import Trainer, TrainingSettings

CPU = torch.device("cpu")


def trainer_of(network, images, **settings):
    return Trainer(network, images, TrainingSettings(**settings), 0, CPU)


@pytest.mark.parametrize(("clip", "scale"), [(5.0, 1.0), (0.5**0.5 / 4, 0.25)])
def test_eq1_and_eq7_one_step_by_hand(clip, scale):
    options = {name: nn.Linear(1, 2, bias=False) for name in "ab"}
    for option in options.values():
        nn.init.ones_(option.weight)
    supernet = Supernet(nn.Sequential(nn.Flatten(), Choice(options)), (1, 1, 1))
    images = Images(np.full((2, 1, 1, 1), 255, np.uint8), np.array([0, 0]))
    settings = {"learning_rate": 0.1, "weight_decay": 0.01, "label_smoothing": 0, "clip": clip}
    loss = trainer_of(supernet, images, precision="fp32", **settings).train([(1,)])
    # Equal logits give gradients of -0.5 and 0.5; Nesterov's first step is (1 + 0.9) of them.
    expected = [1 - 0.1 * 1.9 * (scale * gradient + 0.01) for gradient in (-0.5, 0.5)]
    assert loss == pytest.approx(np.log(2))
    assert options["b"].weight.flatten().tolist() == pytest.approx(expected)
    assert options["a"].weight.flatten().tolist() == [1, 1]


def test_unsampled_weights_and_momentum_stay_bit_identical(digits):
    trainer = trainer_of(supernet_of(chain), digits.split(TRAIN))
    trainer.train([(1, 1, 1, 1)] * 2)
    before = trainer.state()
    trainer.train([(0, 0, 0, 0)] * 2)
    changed = {name for name, x in trainer.state().items() if not np.array_equal(x, before[name])}
    assert changed == {n for n in before if ".options.1." not in n and "normalize" not in n}


@pytest.mark.parametrize("space", [chain, cells])
def test_training_goes_on_bit_for_bit_from_a_saved_state(digits, space):
    straight, broken, resumed = (trainer_of(supernet_of(space), digits.split(TRAIN)) for _ in "abc")
    paths = draw(straight.network.space, 24)
    broken.load(0, straight.state())
    straight.train(paths)
    broken.train(paths[:10])
    resumed.load(broken.step, broken.state())
    resumed.train(paths[10:])
    np.testing.assert_equal(resumed.state(), straight.state())


def test_the_same_trainer_trains_an_extracted_network(digits):
    module = supernet_of(chain).extract((0, 2, 1, 2))
    trainer_of(module, digits.split(TRAIN), epochs=6).fit()
    test = digits.split(TEST)
    predictions = module.eval()(as_input(torch.tensor(test.pixels))).argmax(1).numpy()
    assert (predictions == test.labels).mean() > 0.9


@pytest.mark.parametrize(("space", "contiguous"), [(Tangle, False), (Viewing, True)])
def test_channels_last_is_used_unless_the_network_refuses_it(digits, space, contiguous):
    supernet = supernet_of(space)
    [path] = draw(supernet.space, 1)
    for network in (supernet, supernet.extract(path)):
        trainer = trainer_of(network, digits.split(TRAIN), epochs=1)
        assert 0 < (trainer.train([path]) if network is supernet else trainer.fit()) < 3
        stem = next(m for m in network.modules() if isinstance(m, nn.Conv2d))
        assert stem(torch.rand(2, 1, 8, 8)).is_contiguous() == contiguous


def test_divergence_is_an_error(digits):
    trainer = trainer_of(supernet_of(chain), digits.split(TRAIN), learning_rate=1e30)
    with pytest.raises(RaynasError, match="learning_rate"):
        trainer.train([(0, 0, 0, 0)] * 5)


def test_an_epoch_shows_each_image_once_and_ranks_split_the_batch():
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    batches = ImageBatches(
        Images(pixels, np.arange(12)), 4, Augmentation(shift=0.25, flip=True), 0, CPU
    )
    epochs = [torch.cat([batches.get(3 * e + i)[1] for i in range(3)]).tolist() for e in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[0] != epochs[1]
    assert torch.equal(batches.get(1, rank=1, ranks=2)[0], batches.get(1)[0][1::2])


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_shifts_and_flips_only_when_asked(flip):
    row = np.tile(np.arange(4, dtype=np.uint8), (64, 1, 1))[..., None]
    images, *_ = ImageBatches(
        Images(row, np.zeros(64, int)), 64, Augmentation(shift=0.25, flip=flip), 0, CPU
    ).get(0)
    shifted = {(0, 0, 1, 2), (0, 1, 2, 3), (1, 2, 3, 3)}
    mirrored = {row[::-1] for row in shifted} if flip else set()
    assert set(map(tuple, (images * 255).round().flatten(1).tolist())) == shifted | mirrored


def test_adam_is_torch_s():
    own, other = (torch.nn.Parameter(torch.ones(3, 2)) for _ in range(2))
    settings = OptimiserSettings(optimiser="adam", weight_decay=0.1, clip=None)
    optimiser, reference = (
        Optimiser({"w": own}, settings),
        torch.optim.Adam([other], 0.01, weight_decay=0.1),
    )
    for gradient in torch.randn(5, 3, 2):
        optimiser.step({"w": gradient.clone()}, 0.01)
        other.grad = gradient
        reference.step()
    np.testing.assert_allclose(own.detach(), other.detach(), rtol=1e-6)
