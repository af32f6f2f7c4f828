"""How fast training and whole evaluations are, on synthetic logs of HalfCheetah's sizes.

python -m scripts.time_training updates [--policies 12] [--width 256] [--device cuda]
python -m scripts.time_training evaluation [--transitions 1000000] [--policies 12] [--steps N]
"""

import argparse
import resource
import time

STARTED = time.perf_counter()
STATE, ACTION, LENGTH = 17, 6, 1000
NOISE = 0.005  # Little enough for model rollouts. At 0.1 the game stays on the log.


def synthetic_log(transitions: int, noise: float = NOISE):
    """A stable linear system under random actions."""
    import numpy as np

    rng, episodes = np.random.default_rng(0), max(1, transitions // LENGTH)
    push = rng.normal(size=(ACTION, STATE)).astype(np.float32) / ACTION
    actions = 2 * rng.random((episodes, LENGTH, ACTION), np.float32) - 1
    states = rng.standard_normal((episodes, LENGTH, STATE), np.float32)
    for t in range(1, LENGTH):
        states[:, t] = 0.9 * states[:, t - 1] + actions[:, t - 1] @ push + noise * states[:, t]
    return {
        "observations": states.reshape(-1, STATE),
        "actions": actions.reshape(-1, ACTION),
        "rewards": 1 + states[..., 0].ravel(),
        "terminals": np.zeros(episodes * LENGTH, bool),
        "timeouts": np.arange(episodes * LENGTH) % LENGTH == LENGTH - 1,
    }


def synthetic(transitions: int, policies: int, noise: float = NOISE):
    """That log, and small neural policies."""
    import torch

    import deep_minmax as dm

    torch.manual_seed(0)
    nn = torch.nn
    networks = [
        nn.Sequential(nn.Linear(STATE, 64), nn.ReLU(), nn.Linear(64, ACTION), nn.Tanh())
        for _ in range(policies)
    ]
    return dm.load_dataset(synthetic_log(transitions, noise)), {
        f"policy {i}": network for i, network in enumerate(networks)
    }


class Stopwatch:
    """An observer that notes when each stage reports."""

    def __init__(self, clock=time.perf_counter) -> None:
        self.clock = clock
        self.marks: dict[str, list[tuple[float, int]]] = {}

    def progress(self, task: str, done: int, total: int) -> None:
        self.marks.setdefault(task, []).append((self.clock(), done))

    def step_seconds(self, task: str) -> float:
        """After the first reading, which includes setting up."""
        (start, first), *_, (end, last) = self.marks[task][1:]
        return (end - start) / (last - first)

    def metrics(self, *_: object) -> None:
        """Only times matter here."""


def matmul_peak(device) -> float:
    """Floating-point operations a second, at the precision that training uses."""
    import torch

    from deep_minmax.core.hardware import matmul_precision

    size, times = 8192 if device.type == "cuda" else 1024, []
    matrix = torch.randn(size, size, device=device)
    with matmul_precision(True):
        for _ in range(10):
            began = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training.")
    parser.add_argument("what", choices=["updates", "evaluation"])
    parser.add_argument("--transitions", type=int, default=1_000_000)
    parser.add_argument("--policies", type=int, default=12)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--noise", type=float, default=NOISE)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    import deep_minmax as dm
    from deep_minmax.core.hardware import choose_device

    data, policies = synthetic(args.transitions, args.policies, args.noise)
    watch, is_whole = Stopwatch(), args.what == "evaluation"
    on_the_log = {} if is_whole else {"critic": "network", "imagined_share": 0.0, "replicas": 1}
    settings = dm.Minimax(steps=args.steps, width=args.width, **on_the_log)
    began, cpu = time.perf_counter(), time.process_time()
    dm.evaluate(
        data, policies, estimators=[settings], intervals=is_whole, device=args.device, observers=[watch]
    )
    if is_whole:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"evaluate: {time.perf_counter() - began:.1f} s, {time.process_time() - cpu:.1f} CPU seconds. "
              "With imports and making the log: "
              f"{time.perf_counter() - STARTED:.1f} s. Peak host memory: {memory:.2f} GiB.")  # fmt: skip
        print({task: f"done at {marks[-1][0] - began:.1f} s" for task, marks in watch.marks.items()})
        return
    rate, inputs = args.policies / watch.step_seconds("Training minimax critic"), STATE + 2 * ACTION + 3
    # The critic forwards and backwards, and its target network forwards. No gradient reaches the inputs.
    operations = 2 * settings.batch * args.width * (4 * args.width + 3 * inputs + 4)
    peak = matmul_peak(choose_device(args.device))
    print(
        f"{rate:,.0f} policy-updates a second: {rate * operations / peak:.0%} of the matmul peak, "
        f"{peak / 1e9:,.0f} GFLOP/s."
    )


if __name__ == "__main__":
    main()
