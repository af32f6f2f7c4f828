"""Drawing rows. Random numbers come from the CPU, so a seed means the same on every device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from deep_minmax.core.randomness import derive_seed
from deep_minmax.learning.loop import ROUND

LONGEST_ORDER = 2**22  # Longer training goes through its drawn rows again.


def generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*key))


def uniforms(shape: tuple[int, ...], device: torch.device, *key: object) -> Tensor:
    return torch.rand(shape, generator=generator(*key)).to(device)


def shuffled_grid(count: int, device: torch.device, *key: object) -> tuple[Tensor, Tensor]:
    """Evenly spaced points in [0, 1) from a random offset, and a random order to read them in."""
    source = generator(*key)
    offset, order = float(torch.rand((), generator=source)), torch.randperm(count, generator=source)
    return (torch.arange(count, dtype=torch.float64, device=device) + offset) / count, order.to(device)


def resample(density: Tensor, grid: tuple[Tensor, Tensor]) -> Tensor:
    """Rows in proportion to `density` [N], each as near to its expected count as can be."""
    points, order = grid
    total = density.cumsum(0, dtype=torch.float64)
    return torch.searchsorted(total[:-1], points * total[-1], right=True)[order]


def sample_rows(density: Tensor, count: int, *key: object) -> Tensor:
    return resample(density, shuffled_grid(count, density.device, *key))


class Order:
    """The rows of every round of a training, for each member in proportion to its own density [N].

    Members share their random numbers, so a member's rows don't depend on its company.
    """

    def __init__(self, densities: Iterable[Tensor], steps: int, batch: int, *key: object) -> None:
        rounds, grid, rows = max(1, min(-(-steps // ROUND), LONGEST_ORDER // (ROUND * batch))), None, []
        for density in densities:
            grid = grid or shuffled_grid(rounds * ROUND * batch, density.device, *key)
            rows.append(resample(density, grid).int())
        self.rows = torch.unflatten(torch.stack(rows), 1, (rounds, -1))

    def __call__(self, index: int) -> Tensor:
        """[members, ROUND·batch]."""
        return self.rows[:, index % self.rows.shape[1]].long()


def thin(density: Tensor, count: int, *key: object) -> tuple[Tensor, Tensor]:
    """At most `count` distinct rows, and masses that sum to 1 and stand for `density`."""
    if len(density) <= count:
        return torch.arange(len(density), device=density.device), density / density.sum()
    chance = (density * (count / density.sum())).clamp(max=1)
    crossings = (chance.cumsum(0, dtype=torch.float64) + uniforms((), density.device, *key)).floor()
    rows = crossings.diff(prepend=crossings.new_zeros(1)).nonzero()[:, 0]
    mass = density[rows] / chance[rows]
    return rows, mass / mass.sum()
