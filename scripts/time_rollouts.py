"""Time rollouts beside a plain one-environment loop, on the same episodes of the same policy.

python -m scripts.time_rollouts [--envs Hopper-v5 ...] [--episodes 200] [--workers 1 2 4]
"""

import argparse
import time

import gymnasium as gym
import torch
from torch import nn

from deep_minmax.core import defaults
from deep_minmax.simulation.environments import episode_seed
from deep_minmax.simulation.rollouts import rollout, steps_needed


def make_policy(env: str) -> nn.Module:
    """An untrained network of the size that SAC uses."""
    with gym.make(env) as instance:
        (inputs,), (outputs,) = instance.observation_space.shape, instance.action_space.shape
    torch.manual_seed(0)
    layers = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)
    return nn.Sequential(*layers, nn.Tanh()).eval()


@torch.inference_mode()
def plain_loop(env: str, policy: nn.Module, episodes: int) -> float:
    total = 0.0
    with gym.make(env, max_episode_steps=-1) as instance:
        for episode in range(episodes):
            obs, _ = instance.reset(seed=episode_seed(0, episode))
            for step in range(steps_needed(defaults.GAMMA, None)):
                action = policy(torch.as_tensor(obs, dtype=torch.float32)).numpy()
                obs, reward, terminated, _, _ = instance.step(action)
                total += defaults.GAMMA**step * float(reward)
                if terminated:
                    break
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description="Time rollouts beside a plain one-environment loop.")
    parser.add_argument(
        "--envs", nargs="+", default=["Pendulum-v1", "HalfCheetah-v5"], help="with Box actions"
    )
    parser.add_argument("--episodes", type=int, default=defaults.ROLLOUT_EPISODES)
    parser.add_argument("--workers", nargs="*", type=int, default=[1], help="to time beside the default")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The plain loop's best setting.
    print("| Environment | Method | Seconds | CPU seconds of this process | Value |\n" + "| --- " * 5 + "|")
    for env in args.envs:
        policy = make_policy(env)
        for workers in ["plain loop", *args.workers, None]:
            began, cpu = time.perf_counter(), time.process_time()
            if workers == "plain loop":
                method, value = workers, plain_loop(env, policy, args.episodes)
            else:
                method = f"workers={workers}"
                value = rollout(env, policy, episodes=args.episodes, workers=workers).value
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            print(f"| {env} | {method} | {seconds:.1f} | {cpu:.1f} | {value:.2f} |", flush=True)


if __name__ == "__main__":
    main()
