import base64
import json
import pickle
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import flatten
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies, load_policy
from deep_minmax.simulation.rollouts import rollout

VECTOR = spaces.Box(-np.inf, np.inf, (3,))
LOPSIDED = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
THREE = spaces.Discrete(3)
MIXED = spaces.Dict([("z", VECTOR), ("cell", spaces.Discrete(4)), ("dials", spaces.MultiDiscrete([2, 3]))])
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


class Scatter(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def observe(self):
        obs = self.observation_space.sample()
        return 2 * obs + 30 if self.observation_space is VECTOR else obs

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, {}


def build(
    algorithm, action_space=LOPSIDED, obs_space=VECTOR, policy="MlpPolicy", wrap=None, n=1, sde=False, **net
):
    """A tiny model with random weights, and a batch of observations for it."""
    env = DummyVecEnv([lambda: Scatter(obs_space, action_space)] * n)
    env = VecNormalize(env, **wrap) if wrap is not None else env
    settings = {"use_sde": True} if sde else {}
    if algorithm in (SAC, TQC, TD3, DDPG, DQN, QRDQN):
        settings["buffer_size"] = 64
    net = net if policy == "LinearPolicy" else {"net_arch": [24, 16], **net}
    model = algorithm(policy, env, policy_kwargs=net, seed=0, device="cpu", **settings)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=1.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1)
    env.reset()
    for _ in range(20):
        env.step([action_space.sample()] * n)
    obs = gym.vector.utils.batch_space(obs_space, 200)
    obs.seed(1)
    return model, 3 * obs.sample() + 30 * (wrap is not None) if obs_space is VECTOR else obs.sample()


def bound_to(policy, obs, obs_space=VECTOR, action_space=LOPSIDED):
    rows = flatten(obs_space, obs)
    return bind(policy, obs_space, action_space, rows), rows


def predicted(model, obs):
    wrapper = model.get_vec_normalize_env()
    actions = model.predict(wrapper.normalize_obs(obs) if wrapper else obs, deterministic=True)[0]
    assert len(np.unique(actions, axis=0)) > 1
    return actions


CASES = [
    *[(algorithm, {}) for algorithm in (PPO, A2C, TRPO, SAC, TQC, TD3, DDPG, ARS)],
    *[(algorithm, {"action_space": THREE}) for algorithm in (PPO, DQN, ARS)],
    (ARS, {"policy": "LinearPolicy"}),
    (ARS, {"squash_output": False, "with_bias": False}),
    (PPO, {"sde": True, "squash_output": True}),
    (PPO, {"net_arch": {"pi": [5], "vf": [7]}, "activation_fn": nn.ELU, "share_features_extractor": False}),
    (SAC, {"sde": True, "clip_mean": 0.5}),
    (TD3, {"net_arch": [4] * 6, "activation_fn": nn.LeakyReLU}),
    (PPO, {"wrap": {"clip_obs": 1.0}}),
    (SAC, {"wrap": {"norm_obs": False}}),
    (A2C, {"obs_space": spaces.Discrete(5)}),
    (SAC, {"obs_space": MIXED, "policy": "MultiInputPolicy", "wrap": {"norm_obs_keys": ["z"]}}),
    (A2C, {"obs_space": IMAGE, "policy": "CnnPolicy"}),
]


@pytest.mark.parametrize(("algorithm", "case"), CASES)
def test_the_zip_and_the_live_model_act_as_the_library_does(algorithm, case, tmp_path):
    model, obs = build(algorithm, **case)
    model.save(tmp_path / "agent")
    if "wrap" in case:
        model.get_vec_normalize_env().save(tmp_path / "stats.pkl")
    for policy in (pickle.loads(pickle.dumps(load_policy(tmp_path / "agent.zip"))), model):
        bound, rows = bound_to(policy, obs, case.get("obs_space", VECTOR), case.get("action_space", LOPSIDED))
        assert not bound.is_random
        np.testing.assert_allclose(bound.act(rows), predicted(model, obs), atol=2e-5)


@pytest.mark.parametrize(
    ("algorithm", "case"),
    [(PPO, {}), (SAC, {}), (TQC, {"sde": True, "use_expln": True}), (A2C, {"sde": True, "full_std": False})],
)
def test_sampled_actions_follow_the_librarys_distribution(algorithm, case):
    model, obs = build(algorithm, **case)
    many = obs[:2].repeat(20_000, axis=0)
    if case.get("sde"):
        model.policy.reset_noise(len(many))
    theirs = model.predict(many)[0].reshape(2, 20_000, 2)
    bound, rows = bound_to(load_policy(model, deterministic=False), obs)
    ours = bound.sample(rows[:2], 20_000).numpy()
    assert theirs.std(1).max() > 0.2
    np.testing.assert_allclose(ours.mean(0), theirs.mean(1), atol=0.07)
    np.testing.assert_allclose(ours.std(0), theirs.std(1), atol=0.07)


def test_the_squashed_density_is_the_librarys_in_the_environments_units():
    model, obs = build(SAC)
    obs /= 10
    with torch.no_grad():
        unit, theirs = model.actor.action_log_prob(torch.tensor(obs))
    bound, rows = bound_to(load_policy(model, deterministic=False), obs)
    ours = bound.log_probability(rows, model.policy.unscale_action(unit.numpy()))
    clear = unit.abs().amax(1) < 0.99
    assert clear.sum() > 10
    np.testing.assert_allclose(ours[clear], theirs[clear] - np.log(2 * 0.25), atol=1e-3)


def test_sampled_discrete_agents_give_exact_probabilities():
    ppo, obs = build(PPO, THREE)
    bound, rows = bound_to(load_policy(ppo, deterministic=False), obs, action_space=THREE)
    theirs = ppo.policy.get_distribution(torch.tensor(obs)).distribution.probs
    torch.testing.assert_close(bound.probabilities(rows), theirs)
    dqn, _ = build(DQN, THREE)
    dqn.exploration_rate = 0.3
    bound, _ = bound_to(load_policy(dqn, deterministic=False), obs, action_space=THREE)
    np.testing.assert_allclose(
        bound.probabilities(rows), 0.1 + 0.7 * np.eye(3)[predicted(dqn, obs)], atol=1e-6
    )


@pytest.mark.parametrize(("algorithm", "n"), [(A2C, 1), (SAC, 1), (SAC, 4)])
def test_an_agent_without_its_statistics_is_refused(algorithm, n, tmp_path):
    model, obs = build(algorithm, wrap={}, n=n)
    model.learn(10).save(tmp_path / "agent")
    with pytest.raises(InputError, match=r"VecNormalize.*vecnormalize="):
        bound_to(load_policy(tmp_path / "agent.zip"), obs)
    (tmp_path / "elsewhere").mkdir()
    model.get_vec_normalize_env().save(tmp_path / "elsewhere/s.pkl")
    bound, rows = bound_to(
        load_policy(tmp_path / "agent", vecnormalize=str(tmp_path / "elsewhere/s.pkl")), obs
    )
    np.testing.assert_allclose(bound.act(rows), predicted(model, obs), atol=2e-5)
    raw, _ = bound_to(load_policy(tmp_path / "agent.zip", vecnormalize="none"), obs)
    np.testing.assert_allclose(raw.act(rows), model.predict(obs, deterministic=True)[0], atol=2e-5)


def test_normalised_off_policy_agents_are_refused_and_plain_ones_are_not(tmp_path):
    env = DummyVecEnv([lambda: gym.make("CartPole-v1")])
    env.seed(0)
    env.action_space.seed(0)
    env.reset()
    rows = np.concatenate([env.step([env.action_space.sample()])[0] for _ in range(500)])
    for seed in range(10):
        for name, each in (("plain", env), ("normalised", VecNormalize(env))):
            model = DQN("MlpPolicy", each, buffer_size=8, learning_starts=999, seed=seed, device="cpu")
            model.learn(100).save(tmp_path / name)
        assert not bind(tmp_path / "plain.zip", env.observation_space, env.action_space, rows).is_random
        with pytest.raises(InputError, match="VecNormalize"):
            bind(tmp_path / "normalised.zip", env.observation_space, env.action_space, rows)
    assert rollout("CartPole-v1", tmp_path / "plain.zip", horizon=1, episodes=2).value == 1
    with pytest.raises(InputError, match="VecNormalize"):
        rollout("CartPole-v1", tmp_path / "normalised.zip", horizon=1, episodes=2)


def test_a_maskable_agent_is_refused_without_its_masks(tmp_path):
    model, obs = build(MaskablePPO, THREE)
    model.save(tmp_path / "agent")
    for source in (model, model.policy, tmp_path / "agent.zip"):
        with pytest.raises(InputError, match="action_masks="):
            load_policy(source)

    def masked(obs):
        return model.predict(
            obs, action_masks=np.tile([False, True, False], (len(obs), 1)), deterministic=True
        )[0]

    bound, rows = bound_to(masked, obs, action_space=THREE)
    assert (bound.act(rows) == 1).all()


def test_agents_in_one_folder_get_their_own_statistics_or_none(tmp_path):
    models = {name: build(each)[0].learn(10) for name, each in (("plain_a2c", A2C), ("plain_sac", SAC))}
    models["normalised"], obs = build(TD3, wrap={})
    models["normalised"].learn(10).get_vec_normalize_env().save(tmp_path / "vec_normalize.pkl")
    for name, model in models.items():
        model.save(tmp_path / name)
    policies = load_policies(tmp_path)
    assert policies.keys() == models.keys()
    for name, policy in policies.items():
        np.testing.assert_allclose(policy(torch.tensor(obs)), predicted(models[name], obs), atol=1e-4)
    build(A2C, wrap={})[0].learn(20).save(tmp_path / "stranger")
    with pytest.raises(InputError, match=r"stranger.zip .* nothing ties it to vec_normalize.pkl"):
        load_policies(tmp_path)


def test_each_checkpoint_gets_the_statistics_of_its_step(tmp_path):
    model, obs = build(SAC, wrap={})
    model.learn(10, CheckpointCallback(5, tmp_path, save_vecnormalize=True, save_replay_buffer=True))
    early, late = (policy(torch.tensor(obs)) for policy in load_policies(tmp_path).values())
    np.testing.assert_allclose(late, predicted(model, obs), atol=2e-5)
    assert (early - late).abs().max() > 1e-3  # The weights are the same: learning has not started.


class Doubling(FlattenExtractor):
    def forward(self, obs):
        return 2 * obs


@pytest.mark.parametrize(
    ("algorithm", "case"), [(PPO, {"features_extractor_class": Doubling}), (QRDQN, {"n_quantiles": 2})]
)
def test_a_custom_network_is_refused_as_a_zip_and_works_live(algorithm, case, tmp_path):
    model, obs = build(algorithm, THREE, wrap={}, **case)
    model.save(tmp_path / "agent")
    with pytest.raises(InputError, match="give the model itself"):
        load_policy(tmp_path / "agent.zip")
    model.policy.train()
    bound, rows = bound_to(model, obs, action_space=THREE)
    actions = bound.act(rows)
    assert model.policy.training
    assert actions.tolist() == predicted(model, obs).tolist()


def test_a_models_inner_policy_is_rescaled_like_the_model():
    model, obs = build(SAC)
    bound, rows = bound_to(model.policy, obs)
    np.testing.assert_allclose(bound.act(rows), predicted(model, obs), atol=2e-5)


def test_agents_that_cannot_fit_are_refused():
    with pytest.raises(InputError, match="recurrent"):
        load_policy(build(RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=2)[0])
    for trained, here in ((THREE, spaces.Discrete(4)), (LOPSIDED, spaces.Box(-5, 5, (2,)))):
        with pytest.raises(InputError, match="was trained on"):
            bound_to(*build(A2C, trained), action_space=here)


def test_loading_runs_no_pickled_code_and_needs_no_library(tmp_path, touching):
    model, _ = build(A2C, wrap={})
    model.learning_rate = model.get_vec_normalize_env().extra = touching
    model.save(tmp_path / "agent")
    model.get_vec_normalize_env().save(tmp_path / "agent_vecnormalize.pkl")
    script = (
        "import sys; sys.modules['stable_baselines3'] = None; import deep_minmax as dm;"
        "print(list(dm.load_policy(sys.argv[1])([[0., 0., 0.]]).shape))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "agent.zip"], text=True)
        == "[1, 2]\n"
    )
    with zipfile.ZipFile(tmp_path / "agent.zip") as source, zipfile.ZipFile(tmp_path / "odd.zip", "w") as odd:
        data = json.loads(source.read("data"))
        data["action_space"][":serialized:"] = base64.b64encode(pickle.dumps(touching)).decode()
        odd.writestr("data", json.dumps(data))
        odd.writestr("policy.pth", source.read("policy.pth"))
    with pytest.raises(InputError, match=r"odd\.zip"):
        load_policy(tmp_path / "odd.zip")
    assert not (tmp_path / "ran").exists()


def test_every_public_agent_loads_and_balances_or_fits_its_environment(shared):
    policies = load_policies(shared / "agents")
    files = [path for path in (shared / "agents").rglob("*") if path.suffix in (".zip", ".onnx", ".pkl")]
    assert len(policies) == sum(path.stem != "vecnormalize" for path in files)
    for task, count in (("CartPole", 5), ("Pendulum", 7)):
        agents = [policy for name, policy in policies.items() if task in name]
        assert len(agents) == count
        env = gym.make(f"{task}-v1")
        for policy in agents:
            obs, _ = env.reset(seed=0)
            bound = bind(policy, env.observation_space, env.action_space, obs[None])
            with seeded(0):
                for _ in range(150):
                    obs, _, fell, _, _ = env.step(bound.act(obs[None])[0].numpy())
                    assert not fell
            assert task == "CartPole" or obs[0] > 0.9  # Upright.
