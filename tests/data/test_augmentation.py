"""Shifts and rotations."""

import torch

from capsroute.data import augmentation


def test_shifts_cover_two_pixels_each_way():
    images = torch.zeros(400, 2, 7, 9)
    images[:, :, 3, 4] = torch.tensor([1, 2])
    moves = augmentation.draw_shifts(400, torch.Generator().manual_seed(0))
    shifted = augmentation.shift(images, moves)
    assert torch.equal(shifted[:, 1], 2 * shifted[:, 0])
    assert torch.equal(shifted[:, 0].nonzero()[:, 1:], torch.tensor([3, 4]) + moves)
    assert set(map(tuple, moves.tolist())) == {(y, x) for y in range(-2, 3) for x in range(-2, 3)}


def test_rotation_is_counter_clockwise_and_keeps_proportions():
    images = torch.zeros(2, 3, 9, 15)
    images[..., 3:12] = torch.rand(2, 3, 9, 9)
    turned = augmentation.rotate(images, 90)[..., 3:12]
    torch.testing.assert_close(turned, images[..., 3:12].rot90(1, (2, 3)))


def test_white_paper_stays_white():
    paper = torch.ones(50, 1, 9, 9)
    moves = augmentation.draw_shifts(50, torch.Generator().manual_seed(0))
    torch.testing.assert_close(augmentation.shift(paper, moves), paper)
    torch.testing.assert_close(augmentation.rotate(paper, 45), paper)
