"""Write agents.tar.xz: tiny d3rlpy agents, and what d3rlpy itself says they do. Needs d3rlpy 2.8.1."""

import io
import shutil
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos, models, preprocessing

rng = np.random.default_rng(0)
OBS = (3 * rng.normal(size=(64, 3)) + 1).astype(np.float32)
IMAGES = rng.integers(256, size=(64, 1, 6, 6), dtype=np.uint8)
small = partial(models.VectorEncoderFactory, [6, 6])
standard, min_max = preprocessing.StandardObservationScaler, preprocessing.MinMaxObservationScaler


def actor(config, encoder=None, **settings):
    return config(actor_encoder_factory=encoder or small(), critic_encoder_factory=small(), **settings)


AGENTS = {
    **{
        config.get_type(): actor(config, observation_scaler=standard())
        for config in (algos.CQLConfig, algos.CalQLConfig, algos.DDPGConfig, algos.TD3Config)
    },
    "sac": actor(
        algos.SACConfig, observation_scaler=min_max(), action_scaler=preprocessing.MinMaxActionScaler()
    ),
    "awac": actor(algos.AWACConfig, models.SimBaEncoderFactory(4, 6, 2)),
    "iql": actor(algos.IQLConfig, small("swish", dropout_rate=0.5), value_encoder_factory=small()),
    "td3_plus_bc": actor(algos.TD3PlusBCConfig, small("gelu", use_batch_norm=True)),
    "rebrac": actor(algos.ReBRACConfig, small("tanh", use_layer_norm=True, exclude_last_activation=True)),
    "prdc": actor(algos.PRDCConfig, small(last_activation="tanh")),
    "bc": algos.BCConfig(encoder_factory=small(), policy_type="stochastic"),
    "bcq": actor(algos.BCQConfig, imitator_encoder_factory=small(), n_action_samples=4),
    "discrete_bc": algos.DiscreteBCConfig(encoder_factory=small()),
    "discrete_sac": actor(algos.DiscreteSACConfig),
    "discrete_bcq": algos.DiscreteBCQConfig(encoder_factory=small(), action_flexibility=0.7),
    "discrete_cql": algos.DiscreteCQLConfig(encoder_factory=small(), n_critics=2),
    "discrete_qr": algos.DoubleDQNConfig(
        encoder_factory=small(), q_func_factory=models.QRQFunctionFactory(n_quantiles=3)
    ),
    "discrete_iqn": algos.DQNConfig(
        encoder_factory=small(), q_func_factory=models.IQNQFunctionFactory(embed_size=5)
    ),
    "discrete_pixels": algos.NFQConfig(
        encoder_factory=models.PixelEncoderFactory([[3, 2, 2], [4, 2, 1]], 8, use_batch_norm=True),
        observation_scaler=preprocessing.PixelObservationScaler(),
    ),
}


def export(agent, path):
    """Without the trace's debugging records, which hold this computer's paths."""
    agent.save_policy(str(path))
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith("debug_pkl"):
                target.writestr(name, source.read(name))


def main(folder):
    expected = {"obs": OBS, "images": IMAGES}
    for name, config in AGENTS.items():
        obs = IMAGES if "pixels" in name else OBS
        actions = np.arange(64) % 3 if "discrete" in name else rng.uniform(-2, 3, (64, 2)).astype(np.float32)
        log = d3rlpy.dataset.MDPDataset(obs, actions, np.ones(64), np.arange(64) % 32 == 31)
        config.batch_size = 8
        agent = config.create()
        logger = d3rlpy.logging.FileAdapterFactory(str(folder / "d3rlpy_logs"))
        logger = logger if name == "sac" else d3rlpy.logging.NoopAdapterFactory()
        agent.fit(log, 10, 5, "run", with_timestamp=False, logger_adapter=logger, show_progress=False)
        while True:  # Until the actions vary enough to tell a wrong network from the right one.
            for module in vars(agent.impl.modules).values():
                for weight in module.parameters() if isinstance(module, torch.nn.Module) else ():
                    torch.nn.init.normal_(weight, std=0.5)
            expected[name] = agent.predict(obs)
            if expected[name].std(0).min() > (0.6 if "discrete" in name else 0.1):
                break
        agent.save(str(folder / f"{name}.d3"))
        if name in ("sac", "iql", "awac", "discrete_sac"):
            draws = agent.sample_action(obs[:4].repeat(50_000, 0)).reshape(4, 50_000, -1)
            expected[f"{name} moments"] = np.stack([draws.mean(1), draws.std(1)])
        if name in ("discrete_iqn", "bcq"):
            export(agent, folder / f"{name}_traced.pt")
        if name == "sac":
            agent.save_model(str(folder / "d3rlpy_logs/run/weights.pt"))
    for path in folder.rglob("*_grad.csv"):
        path.unlink()
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    d3rlpy.seed(0)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
        shutil.make_archive(str(Path(__file__).with_name("agents")), "xztar", name)
