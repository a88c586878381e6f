"""The U-Net space gives scores for each pixel of any image."""

import pytest
import torch
from toys import counted_cost, draw

import raynas
from raynas.networks.unet import unet


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 13), (3, 37, 50)])
def test_a_path_keeps_the_image_s_size_and_exports_with_any_batch(shape):
    supernet = raynas.Supernet(unet(shape[0], 5, width=4, depth=2, image_size=shape[1:]), shape)
    [path] = draw(supernet.space, 1)
    network, images = supernet.extract(path).eval(), torch.rand(3, *shape)
    assert counted_cost(network, images[:1]) == supernet.space.cost(path)
    batch = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(network, (images[:2],), dynamic_shapes=batch).module()
    assert exported(images).shape == (3, 5, *shape[1:])
    torch.testing.assert_close(exported(images), network(images))


def test_the_default_space_is_small_and_its_paths_differ_in_cost():
    space = raynas.Supernet(unet(3, 2), (3, 64, 64)).space

    def macs(path):
        return space.cost(tuple(path))["macs"]

    def extreme(pick):
        path = [0] * len(space.choices)
        for at, choice in enumerate(space.choices):
            others = (
                [*path[:at], option, *path[at + 1 :]] for option in range(len(choice.options))
            )
            path = pick(others, key=macs)
        return macs(path)

    assert 4 * extreme(min) < extreme(max) < 60e6
