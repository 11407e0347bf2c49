"""A small capsule U-Net learns which strokes belong to which of two overlapping digits.

    python -m examples.overlapping_digits [STEPS]

Each picture is a digit from 0 to 4 drawn over one from 5 to 9. At each pixel the network has a
capsule for either digit, whose length says whether that digit has ink there.
"""

import sys

import torch
from torch import Tensor, nn

from capsroute import CapsuleConv, PrimaryCaps, SlimCapsuleConv
from capsroute.data import sources


class Separator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU())
        self.primary = PrimaryCaps(16, 2, 8, 5, stride=2, padding=2, flatten=False)
        # Only directions agree, and the sums are left as they are, so that they do not shrink.
        rule = dict(r=2, agreement="cosine", squash=False)
        self.down = nn.Sequential(
            CapsuleConv(2, 8, 4, 8, 3, stride=2, padding=1, init_std=0.3, **rule),
            SlimCapsuleConv(4, 8, 4, 8, 5, padding=2, share_weights=False, init_std=0.1, r=2),
            SlimCapsuleConv(4, 8, 2, 8, 4, 2, 1, transposed=True, share_weights=False, **rule),
        )
        self.up = SlimCapsuleConv(4, 8, 2, 4, 4, 2, 1, transposed=True, share_weights=False, r=2)

    def forward(self, pictures: Tensor) -> Tensor:
        fine = self.primary(self.stem(4 * pictures))
        return self.up(torch.cat([fine, self.down(fine)], 1)).norm(dim=2)


def pairs(split: sources.Split, count: int) -> tuple[Tensor, Tensor]:
    """Pictures [count, 1, 28, 28], and the ink of their two digits [count, 2, 28, 28]."""
    groups = split.images[split.labels < 5], split.images[split.labels >= 5]
    digits = torch.cat([group[torch.randint(len(group), (count,))] for group in groups], 1) / 255
    return digits.amax(1, keepdim=True), digits > 0.5


def overlap(found: Tensor, ink: Tensor) -> float:
    """Intersection over union."""
    return float((found & ink).sum() / (found | ink).sum())


def main(steps: int = 2000) -> tuple[float, float]:
    torch.manual_seed(0)
    data, model = sources.load("sample"), Separator()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        pictures, ink = pairs(data.train, 32)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(pictures), ink.float()).backward()
        optimizer.step()
        schedule.step()

    pictures, ink = pairs(data.test, 500)
    with torch.no_grad():
        learnt, unseparated = overlap(model(pictures) > 0.5, ink), overlap(pictures > 0.5, ink)
    print(f"Intersection over union on test digits: {learnt:.2f}")
    print(f"If all the ink is given to both digits: {unseparated:.2f}")
    return learnt, unseparated


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
