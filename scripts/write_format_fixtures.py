"""Write tests/data/formats/ with the libraries themselves: python scripts/write_format_fixtures.py LIBRARY

Each library plays `Walk` through its own collector and saves the log through its own writer. Its archive also
holds played.json, the episodes as the environment saw them. The libraries pin conflicting versions, so
install one at a time, in an environment of its own. docs/formats.md lists the versions.
"""

import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np

TIME_LIMIT = 6
Step = tuple[list[float], int, float, list[float], bool]  # Observation, action, reward, next one, terminated.


class Walk(gymnasium.Env[Any, Any]):
    """Step left, stay or step right, until the walker leaves [-1, 1] or the time is up."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(3)
    played: ClassVar[list[list[Step]]] = []

    def __init__(self, *_: Any) -> None:
        self.state = np.zeros(2, np.float32)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.noise = np.random.default_rng(len(self.played))
        self.state = self.noise.uniform(-0.5, 0.5, 2).astype(np.float32)
        self.steps: list[Step] = []
        self.played.append(self.steps)
        return self.state, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before, move = self.state, int(action) - 1
        self.state = (before + self.noise.normal([0.4 * move, 0], 0.05)).astype(np.float32)
        reward, terminated = float(self.state[1]), bool(abs(self.state[0]) > 1)
        self.steps.append((before.tolist(), int(action), reward, self.state.tolist(), terminated))
        return self.state, reward, terminated, not terminated and len(self.steps) == TIME_LIMIT, {}


PLAYED: dict[str, list[list[Step]]] = {}


def remember(*logs: str) -> None:
    """The episodes since the last call are what these logs were written from."""
    PLAYED.update({log: [episode for episode in Walk.played if episode] for log in logs})
    Walk.played.clear()


def torchrl() -> None:
    import torch
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

    def two_envs() -> Any:
        return SerialEnv(2, lambda: GymWrapper(Walk()))

    torch.manual_seed(0)
    rollout = TransformedEnv(two_envs(), StepCounter()).rollout(20, break_when_any_done=False)
    rollout.memmap("rollout")
    rollout.to_h5("rollout.h5").close()
    remember("rollout", "rollout.h5")
    sizes = {"buffer": (60, 1), "full_buffer": (27, 1), "buffer_2d": (60, 2), "full_buffer_2d": (28, 2)}
    buffers = {
        name: TensorDictReplayBuffer(storage=LazyTensorStorage(size, ndim=ndim))
        for name, (size, ndim) in sizes.items()
    }
    for batch in Collector(two_envs(), None, frames_per_batch=8, total_frames=40):
        for name, buffer in buffers.items():
            buffer.extend(batch.clone() if name.endswith("2d") else batch.reshape(-1))
    for name, buffer in buffers.items():
        buffer.dumps(name)
    remember(*buffers)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(30))  # As PPO's, it holds the latest batch.
    for batch in Collector(two_envs(), None, frames_per_batch=30, total_frames=60):
        buffer.extend(batch.reshape(-1))
    buffer.dumps("one_batch")
    remember("one_batch")


def tianshou() -> None:
    from tianshou.algorithm.algorithm_base import RandomActionPolicy
    from tianshou.data import Collector, ReplayBuffer, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    buffers = {
        "buffer.hdf5": ReplayBuffer(60),
        "full_buffer.hdf5": ReplayBuffer(27),
        "no_next.hdf5": ReplayBuffer(60, ignore_obs_next=True),
        "vector.hdf5": VectorReplayBuffer(60, 2),
        "full_vector.hdf5": VectorReplayBuffer(28, 2),
    }
    for name, buffer in buffers.items():
        envs = DummyVectorEnv([Walk] * getattr(buffer, "buffer_num", 1))
        collector = Collector(RandomActionPolicy(Walk.action_space), envs, buffer)
        collector.collect(n_step=40, random=True, reset_before_collect=True)
        buffer.save_hdf5(name)
        remember(name)


def rllib() -> None:
    """The runners are used directly, and Ray Data's tables are written with pyarrow: no cluster starts."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    import pyarrow.parquet as pq
    from ray.data._internal.arrow_block import ArrowBlockBuilder
    from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
    from ray.rllib.evaluation import RolloutWorker
    from ray.rllib.offline.json_writer import _to_json_dict
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    def write_parquet(items: list[Any], path: str) -> None:
        rows = [item if isinstance(item, dict) else {"item": item} for item in items]  # As in `from_items`.
        table = ArrowBlockBuilder._table_from_pydict({key: [row[key] for row in rows] for key in rows[0]})
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path)

    def config() -> Any:
        sampling = {"num_env_runners": 0, "num_envs_per_env_runner": 2, "rollout_fragment_length": 5}
        return PPOConfig().environment(Walk).env_runners(**sampling).debugging(seed=0)

    old = config().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    worker = RolloutWorker(
        env_creator=Walk, default_policy_class=PPOTorchPolicy, config=old.offline_data(output="json")
    )
    batches = [worker.sample() for _ in range(4)]
    write_parquet([_to_json_dict(batch, ["obs", "new_obs"]) for batch in batches], "batches.parquet")
    worker.foreach_env(lambda env: env.steps.pop())  # The sampler is a step ahead of what it has written.
    remember("json", "batches.parquet")
    layouts = {"episodes": (True, []), "packed_rows": (False, ["obs", "new_obs"]), "rows": (False, [])}
    for name, (episodes, packed) in layouts.items():
        runner = OfflineSingleAgentEnvRunner(
            config=config().offline_data(
                output=name,
                output_write_episodes=episodes,
                output_compress_columns=packed,
                output_max_rows_per_file=10**6,  # So that the runner keeps what it would write.
            )
        )
        for run in range(1, 3):
            runner.sample(num_timesteps=20)
            write_parquet(runner._samples, f"{name}/walk/run-000001-{run:05}/0.parquet")
            runner._samples.clear()
        remember(name)


def dreamer() -> None:
    import elements
    import embodied

    class Adapter(embodied.Env):
        act_space: ClassVar = {"action": elements.Space(np.int32, (), 0, 3), "reset": elements.Space(bool)}

        def __init__(self) -> None:
            self.walk = Walk()

        def step(self, action: dict[str, Any]) -> dict[str, Any]:
            first = bool(action["reset"])
            state, reward, terminated, truncated, *_ = (
                (self.walk.reset()[0], 0, False, False) if first else self.walk.step(action["action"])
            )
            flags = {"is_first": first, "is_last": terminated or truncated, "is_terminal": terminated}
            return {"vector": state, "reward": np.float32(reward), **flags}

    replay = embodied.Replay(length=2, directory="replay", chunksize=8, save_wait=True)
    driver, agent = (
        embodied.Driver([Adapter] * 2, parallel=False),
        embodied.RandomAgent({}, Adapter.act_space),
    )
    driver.on_step(replay.add)
    driver.reset(agent.init_policy)
    driver(agent.policy, steps=50)
    replay.save()
    remember("replay")


def lerobot() -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    shapes = {"observation.state": 2, "action": 1, "next.reward": 1, "next.done": 1}
    features = {
        name: {"dtype": {"action": "int64", "next.done": "bool"}.get(name, "float32"), "shape": (size,)}
        for name, size in shapes.items()
    }
    dataset = LeRobotDataset.create("local/walk", 10, features, root="dataset", use_videos=False)
    env = Walk()
    for _ in range(10):
        (state, _), done = env.reset(), False
        while not done:
            action = env.action_space.sample()
            following, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            values = (state, np.array([action]), np.float32([reward]), np.array([done]))
            dataset.add_frame({**dict(zip(shapes, values, strict=True)), "task": "walk"})
            state = following
        dataset.save_episode()
    dataset.finalize()
    remember("dataset")


def imitation() -> None:
    from imitation.data import rollout, serialize
    from stable_baselines3.common.vec_env import DummyVecEnv

    for name, exclude_infos in (("final.npz", True), ("with_infos", False)):  # Folders, whatever their names.
        until, rng = rollout.make_sample_until(min_episodes=10), np.random.default_rng(0)
        episodes = rollout.rollout(
            None, DummyVecEnv([Walk]), until, rng, unwrap=False, exclude_infos=exclude_infos
        )
        serialize.save(name, episodes)
        remember(name)


def main(library: str) -> None:
    writers: list[Callable[[], None]] = [torchrl, tianshou, rllib, dreamer, lerobot, imitation]
    target = Path(__file__).resolve().parents[1] / "tests" / "data" / "formats" / f"{library}.zip"
    np.random.seed(0)
    Walk.action_space.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {write.__name__: write for write in writers}[library]()
        Path("played.json").write_text(json.dumps(PLAYED))
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(path for path in Path().rglob("*") if path.is_file()):
                archive.write(path)


if __name__ == "__main__":
    main(sys.argv[1])
