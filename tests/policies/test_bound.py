import math
import pickle
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, MultivariateNormal, Normal, Uniform

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.policies.bound import CHUNK_ROWS, bind
from deep_minmax.policies.load import load_policy
from deep_minmax.policies.noise import with_noise

OBS = spaces.Box(-np.inf, np.inf, (3,))
TORQUE = spaces.Box(-2, 2, (1,))
PAIR = spaces.Box(-2, 2, (2,))
LEVERS = spaces.Discrete(3, start=5)
ROWS = np.random.default_rng(0).uniform(-1, 1, (300, 3)).astype(np.float32)
LOG_ROOT_TAU = math.log(math.tau) / 2


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def first_column(dtype=torch.float32):
    layer = nn.Linear(3, 1, bias=False, dtype=dtype)
    layer.weight.data = torch.tensor([[1.0, 0, 0]], dtype=dtype)
    return layer


def overwriting(obs):
    obs[:, 1:] = 0
    return obs.sum(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "policy",
    [
        first_column(),
        first_column(torch.float64),
        lambda obs, net=first_column(torch.float64): net(obs),  # noqa: B008
        lambda obs: obs[:, 0],
        lambda obs: obs[:, :1].squeeze(),
        lambda obs: obs[:, :1].astype(np.float64),
        lambda obs: np.arctan(np.tan(obs[:, 0])),
        lambda obs: obs @ np.array([1.0, 0, 0]),
        lambda obs: [[float(row[0])] for row in obs],
        overwriting,
    ],
)
def test_every_style_of_policy_gives_the_same_actions(policy):
    rows = ROWS.copy()
    bound = pickle.loads(pickle.dumps(bind(policy, OBS, TORQUE, rows)))
    torch.testing.assert_close(bound.act(rows), torch.tensor(ROWS[:, :1]))
    assert bound.act(rows[:1]).shape == (1, 1)
    assert bound.act(rows[:0]).shape == (0, 1)
    assert not bound.is_random
    assert (rows == ROWS).all()


def test_a_float64_module_sees_a_float64_log_unrounded():
    net = nn.Linear(3, 1).double()
    net.weight.data, net.bias.data = first_column(torch.float64).weight.data, torch.tensor([-1e9]).double()
    rows = ROWS.astype(np.float64) + 1e9
    torch.testing.assert_close(bind(net, OBS, TORQUE, rows).act(rows), torch.tensor(ROWS[:, :1]))


@pytest.mark.parametrize(
    "reach", [lambda net: net, lambda net: net.forward, lambda net: lambda obs: net(obs)]
)
def test_a_module_in_training_mode_is_evaluated_and_left_as_found(reach):
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1), nn.Tanh())
    net[3].eval()
    modes = [module.training for module in net.modules()]
    bound = bind(reach(net), OBS, TORQUE, ROWS)
    actions = bound.act(ROWS)
    assert [module.training for module in net.modules()] == modes
    assert net[1].num_batches_tracked == 0
    assert not bound.is_random
    assert not actions.requires_grad
    torch.testing.assert_close(actions, net.eval()(torch.tensor(ROWS)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("reach", [lambda net: net, lambda net: lambda obs: Normal(net(obs), 1e-9)])
def test_a_module_on_a_gpu_stays_there(reach):
    net = first_column().cuda()
    torch.testing.assert_close(bind(reach(net), OBS, TORQUE, ROWS).act(ROWS), torch.tensor(ROWS[:, :1]))
    assert net.weight.is_cuda


def test_structured_observations_arrive_in_their_structure():
    space = spaces.Dict(cell=spaces.Discrete(3), more=spaces.Tuple([spaces.Box(-1, 1, (2,))]))
    rows = np.array([[2, 0.5, -1], [0, 0.5, 1]], np.float32)
    table = torch.tensor([10.0, 20.0, 30.0]) / 100
    bound = bind(lambda obs: table[obs["cell"]] * obs["more"][0][:, 1], space, TORQUE, rows)
    assert bound.act(rows)[:, 0].tolist() == pytest.approx([-0.3, 0.1])


@pytest.mark.parametrize(
    ("policy", "space", "message"),
    [
        (lambda obs: obs, TORQUE, r"shape \[251, 3\].*needs \[251, 1\]"),
        (lambda obs: obs[:, :2].T, PAIR, r"shape \[2, 251\]"),
        (lambda obs: obs[0, :1], TORQUE, "takes a batch"),
        (lambda obs: obs, LEVERS, "argmax"),
        (lambda obs: obs.argmax(1), LEVERS, "integers from 5 to 7"),
        (lambda obs: obs[:, 0] + 6, LEVERS, "integers from 5 to 7"),
        (lambda obs: obs.argmax(1), TORQUE, "return floats"),
        (lambda obs: obs[:, 0].log(), TORQUE, "NaN"),
        (lambda obs: obs[:, 0] + 50, TORQUE, "100% of its actions outside the bounds"),
        (lambda obs: (obs[:, 0], None), TORQUE, "returns a tuple"),
        (lambda obs: None, TORQUE, "returns a NoneType"),
        (lambda obs: Categorical(logits=obs[:, :2]), LEVERS, "one row of 3"),
        (lambda obs: obs[:, 0] - obs[:, 0].mean(), TORQUE, "mixes rows"),
        (nn.Linear(4, 1), TORQUE, "shapes cannot be multiplied"),
    ],
)
def test_the_probe_names_the_policy_and_its_fault(policy, space, message):
    with pytest.raises(InputError, match=f"^The policy 'mine' .*{message}"):
        bind(policy, OBS, space, ROWS, "mine")


def test_an_infinite_action_is_refused_after_the_probe_too():
    bound = bind(lambda obs: obs[:, 0].exp() / 2, OBS, TORQUE, ROWS, "mine")
    with pytest.raises(InputError, match="'mine' returns NaN or infinite"):
        bound.act(np.full((1, 3), 1e3, np.float32))


def test_overshoot_is_clipped_and_noted():
    bound = bind(lambda obs: 3 * obs[:, 0], OBS, TORQUE, ROWS)
    torch.testing.assert_close(bound.act(ROWS), torch.tensor(3 * ROWS[:, :1]).clamp(-2, 2))
    assert "clipped" in bound.notes[0]
    assert (bind(load_policy(lambda obs: obs[:, 0] + 50, clip=True), OBS, TORQUE, ROWS).act(ROWS) == 2).all()


def test_rows_keep_their_order_across_chunks():
    rows = np.tile(ROWS, (2 * CHUNK_ROWS // len(ROWS) + 1, 1))
    bound = bind(lambda obs: obs.argmax(1) + 5, OBS, LEVERS, rows)
    assert bound.act(rows).tolist() == (rows.argmax(1) + 5).tolist()
    assert bound.probabilities(rows).tolist() == np.eye(3)[rows.argmax(1)].tolist()


@pytest.mark.parametrize("coin", [lambda: torch.rand(1), np.random.rand, random.random])
def test_rare_exploration_counts_as_random_and_the_probe_draws_nothing(coin):
    with seeded(1):
        expected = coin()
    with seeded(1):
        bound = bind(lambda obs: [5 + int(coin() < 1e-9) for _ in obs], OBS, LEVERS, ROWS)
        assert coin() == expected
    assert bound.is_random
    assert bound.probabilities(ROWS) is None


def test_a_policy_with_its_own_generator_is_called_for_each_draw():
    generator = np.random.default_rng(0)
    bound = bind(lambda obs: generator.uniform(size=len(obs)), OBS, TORQUE, ROWS)
    assert bound.sample(ROWS[:2], 5).unique().numel() == 10
    with pytest.raises(InputError, match="can't be made deterministic"):
        bind(load_policy(bound.source.policy, deterministic=True), OBS, TORQUE, ROWS)


def test_a_categorical_gives_exact_chances_and_many_draws_from_one_pass():
    calls = []

    def policy(obs):
        calls.append(len(obs))
        return Categorical(torch.tensor([0.2, 0.0, 0.8]).expand(len(obs), 3))

    bound = bind(policy, OBS, LEVERS, ROWS)
    calls.clear()
    draws = bound.sample(ROWS, 50)
    assert calls == [300]
    assert draws.shape == (50, 300)
    assert draws.unique().tolist() == [5, 7]
    assert (draws == 7).float().mean() == pytest.approx(0.8, abs=0.02)
    assert bound.log_probability(ROWS[:3], np.array([5, 6, 7])).exp().tolist() == pytest.approx([0.2, 0, 0.8])
    assert (bind(load_policy(policy, deterministic=True), OBS, LEVERS, ROWS).act(ROWS) == 7).all()


def test_a_bernoulli_chooses_between_two_actions():
    bound = bind(lambda obs: Bernoulli(torch.full((len(obs), 1), 0.3)), OBS, spaces.Discrete(2), ROWS)
    assert bound.probabilities(ROWS)[0].tolist() == pytest.approx([0.7, 0.3])


@pytest.mark.parametrize(
    ("law", "expected"),
    [
        (lambda zero: Normal(zero, 1), [-2 * LOG_ROOT_TAU, -2 * LOG_ROOT_TAU - 1.125]),
        (lambda zero: Independent(Normal(zero, 1), 1), [-2 * LOG_ROOT_TAU, -2 * LOG_ROOT_TAU - 1.125]),
        (lambda zero: MultivariateNormal(zero, torch.eye(2)), [-2 * LOG_ROOT_TAU, -2 * LOG_ROOT_TAU - 1.125]),
        (lambda zero: Uniform(zero - 1, zero + 1), [math.log(1 / 4), -math.inf]),
    ],
)
def test_densities_are_joint_over_action_dimensions(law, expected):
    bound = bind(lambda obs: law(torch.zeros(len(obs), 2)), OBS, PAIR, ROWS)
    assert bound.log_probability(ROWS[:2], np.array([[0, 0], [0, 1.5]])).tolist() == pytest.approx(expected)
    assert bound.sample(ROWS, 20).abs().max() <= 2


def test_gaussian_noise_scales_with_the_bound_and_piles_up_on_it():
    noisy = with_noise(lambda obs: np.ones(len(obs)), 0.5, TORQUE)  # N(1, 1), clipped at 2.
    bound, tail = bind(noisy, OBS, TORQUE, ROWS), 0.158655
    assert (bound.sample(ROWS, 100) == 2).float().mean() == pytest.approx(tail, abs=0.01)
    assert bound.log_probability(ROWS[:2], np.array([[1.0], [2.0]])).tolist() == pytest.approx(
        [-LOG_ROOT_TAU, math.log(tail)], abs=1e-4
    )
    assert noisy(torch.tensor(ROWS)).shape == (300, 1)


def test_epsilon_greedy_flips_a_coin_for_each_row_and_stacks():
    bound = bind(with_noise(lambda obs: torch.full((len(obs),), 6), 0.3, LEVERS), OBS, LEVERS, ROWS)
    assert bound.probabilities(ROWS)[0].tolist() == pytest.approx([0.1, 0.8, 0.1])
    assert (bound.act(np.tile(ROWS, (10, 1))) - 5).bincount() / 3000 == pytest.approx(
        [0.1, 0.8, 0.1], abs=0.03
    )
    twice = bind(with_noise(bound, 0.5, LEVERS), OBS, LEVERS, ROWS)
    assert twice.probabilities(ROWS)[0, 1] == pytest.approx(0.4 + 0.5 / 3)


@pytest.mark.parametrize(
    ("sigma", "space", "message"),
    [(-1, TORQUE, "0 or more"), (2, LEVERS, "0 to 1"), (0.1, spaces.Box(-np.inf, np.inf, (1,)), "no bounds")],
)
def test_meaningless_noise_is_refused(sigma, space, message):
    with pytest.raises(InputError, match=message):
        bind(
            with_noise(lambda obs: 5 + 0 * obs[:, 0] if space == LEVERS else obs[:, 0], sigma),
            OBS,
            space,
            ROWS,
        )
