import torch
from torch.nn.functional import layer_norm

from deep_minmax.learning.networks import Critic, Sign, envelope
from deep_minmax.learning.sampling import resample, shuffled_grid, thin


def scrambled(network, size=1.0):
    source = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data.copy_(size * torch.randn(parameter.shape, generator=source))
    return network, torch.randn(2, 50, 3, generator=source)


def test_weights_are_bounded_and_odd_in_the_last_layer():
    sign, x = scrambled(Sign([0, 1], [3, 8, 8, 1]), size=10)
    m = envelope(torch.logspace(-6, 6, 50), 1.0, share=0.8, bound=5)
    weight = m * sign(x)
    assert weight.abs().max() == 5
    sign.weights[-1].data.neg_()
    sign.biases[-1].data.neg_()
    assert torch.equal(m * sign(x), -weight)


def test_the_critic_stays_in_the_range_of_returns():
    critic, x = scrambled(Critic([0, 1], [3, 8, 8, 1], 100, (-2, 7), timed=False))
    assert critic.bounded(x).aminmax() == (-2, 7)


def test_the_critics_shortcuts_are_layer_norm_and_its_gradient():
    critic, x = scrambled(Critic([0, 1], [3, 8, 8, 1], 2, (-9, 9), timed=False).double())
    x, (w, b) = x.double(), (critic.weights, critic.biases)
    b[1].data.sub_(b[1].data.mean(-1, keepdim=True))
    plain = 2 * (layer_norm((x @ w[0] + b[0]).relu() @ w[1] + b[1], [8], eps=0).relu() @ w[2] + b[2])[..., 0]
    torch.testing.assert_close(critic(x), plain)
    torch.testing.assert_close((critic.basis(x) * critic.last_layer()[:, None]).sum(-1), plain)
    ours, theirs = (torch.autograd.grad(q.square().sum(), [*w, b[0], b[2]]) for q in (critic(x), plain))
    torch.testing.assert_close(ours, theirs)


def test_resampling_gives_each_row_its_share():
    rows = resample(torch.tensor([0.0, 1, 3, 0, 6]), shuffled_grid(1000, torch.device("cpu"), 0))
    assert rows.bincount().tolist() == [0, 100, 300, 0, 600]


def test_thinning_keeps_weighted_means():
    density = torch.arange(1.0, 10_001) ** 4
    rows, mass = thin(density, 3000, 0)
    assert len(rows.unique()) == len(rows) <= 3000
    torch.testing.assert_close(
        mass @ rows.float(), density @ torch.arange(10_000.0) / density.sum(), rtol=1e-3, atol=0
    )
