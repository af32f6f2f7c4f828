"""Exported graphs: torch.export, TorchScript and ONNX."""

import io
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from deep_minmax.core.errors import InputError
from deep_minmax.policies.calling import evaluating
from deep_minmax.policies.noise import Policy


def torch_format(path: Path) -> type["ExportedProgram | TorchScript"] | None:
    """Told by the archive's names, since both formats, and plain checkpoints, are saved as `.pt`."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return ExportedProgram
    return TorchScript if "constants.pkl" in names else None


class _Graph:
    """Runtimes can't be pickled, so a graph travels as its file's bytes."""

    def __init__(self, content: bytes) -> None:
        self.content, self.can_vmap = content, True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)

    def _run(self, obs: Any) -> Any:
        raise NotImplementedError

    def _in_blocks_of(self, size: int, obs: Any) -> Tensor:
        """Any batch, through a graph that takes `size` rows."""
        count = len(tree_leaves(obs)[0])
        index = torch.arange(-(-count // size) * size).clamp(max=count - 1).view(-1, size)
        blocks, outputs = tree_map(lambda part: torch.as_tensor(part)[index], obs), None
        if self.can_vmap:
            with suppress(RuntimeError):  # Some operators have no batching rule.
                outputs = torch.vmap(self._run, randomness="different")(blocks)
        if outputs is None:
            self.can_vmap = False
            outputs = torch.stack([self._run(tree_map(itemgetter(i), blocks)) for i in range(len(index))])
        was_squeezed = size == 1 and outputs.shape[1:2] != (1,)
        return outputs if was_squeezed else outputs.flatten(0, 1)[:count]


class TorchScript(_Graph):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.load.*")  # Deprecated, but the only way.
            self.module = torch.jit.load(_for_the_cpu(content), map_location="cpu").eval()
        self.n_inputs = len(self.module.forward.schema.arguments) - 1
        self.takes_batches: bool | None = None

    def __call__(self, obs: Any) -> Any:
        if self.takes_batches is None:
            # A trace of one row may have that size among its constants, as d3rlpy's IQN does. It can then
            # run, wrongly, on sizes that divide one of its others, so the trial's size is a prime.
            self._run(tree_map(lambda part: part[[0]], obs))
            self.takes_batches = False
            with suppress(RuntimeError):
                self._run(tree_map(lambda part: part[[0] * 251], obs))
                self.takes_batches = True
        if self.takes_batches:
            return self._run(obs)
        # Its fused kernels can't be vectorised.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self._in_blocks_of(1, obs)

    def _run(self, obs: Any) -> Any:
        # d3rlpy exports a Tuple observation as one argument for each part.
        return self.module(*obs) if isinstance(obs, tuple) and self.n_inputs > 1 else self.module(obs)


def _for_the_cpu(content: bytes) -> io.BytesIO:
    """A trace names the device of each tensor that it creates in its code, which `map_location` leaves."""
    moved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(moved, "w") as target:
        for name in source.namelist():
            part = source.read(name)
            if name.endswith(".py"):
                part = re.sub(rb'torch\.device\("[\w:]+"\)', b'torch.device("cpu")', part)
            target.writestr(name, part)
    moved.seek(0)
    return moved


class ExportedProgram(_Graph):
    def __init__(self, content: bytes) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__(content)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")  # PyTorch's own buffer.
            program = move_to_device_pass(torch.export.load(io.BytesIO(content)), "cpu")
        names = program.graph_signature.user_inputs
        self.inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        self.template = program.call_spec.in_spec.unflatten([0] * len(self.inputs))[0]
        self.module = program.module()
        size = self.inputs[0].shape[0]
        self.is_static = isinstance(size, int)
        limit = size if self.is_static else program.range_constraints[size.node.expr].upper
        self.batch = int(min(limit, 2**31))
        self.can_vmap = self.is_static

    def __call__(self, obs: Any) -> Any:
        if isinstance(self.template[0], dict):  # The graph takes a dict's entries in the order of its export.
            obs = {key: obs[key] for key in self.template[0]}
        count = len(tree_leaves(obs)[0])
        # A dynamic batch dimension is traced for two rows or more.
        size = self.batch if self.is_static else min(self.batch, max(count, 2))
        with evaluating(self.module):
            return self._in_blocks_of(size, obs)

    def _run(self, obs: Any) -> Tensor:
        dtypes = iter(value.dtype for value in self.inputs)
        obs = tree_map(lambda part: part.to(next(dtypes)), obs)
        output = self.module(*obs) if len(self.template) > 1 else self.module(obs)
        if not isinstance(output, Tensor):
            raise InputError(
                f"returns a {type(output).__name__}. Export a module that returns the actions alone."
            )
        return output


def load_onnx(path: Path, output: str | None = None) -> Policy:
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError:
        raise InputError(f'{path} needs ONNX Runtime. Install it with: pip install ".[onnx]"') from None
    model = onnx.load(path)  # It also brings in weights kept in a file beside this one.
    names = [each.name for each in model.graph.output]
    chosen = [
        name for name in names if (name == output if output else len(names) == 1 or "action" in name.lower())
    ]
    if len(chosen) != 1:
        raise InputError(
            f"{path} has the outputs {names}. Say which holds the actions, as in {path}:{names[0]}"
        )
    for each in [each for each in model.graph.output if each.name != chosen[0]]:
        model.graph.output.remove(each)
    return Onnx(model.SerializeToString())


class Onnx(_Graph):
    def __init__(self, content: bytes) -> None:
        import onnx

        super().__init__(content)
        self.session, self.can_vmap = _session(content), False
        model = onnx.load_from_string(content)
        weights = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        self.dtypes = {
            each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            for each in inputs
        }
        self.batch = inputs[0].type.tensor_type.shape.dim[0].dim_value  # 0 where it is dynamic.
        # Most graphs exported for one batch size work for any, once their declared shapes allow it.
        self.wide, self.wide_is_checked = None, False
        if self.batch:
            for each in inputs:
                each.type.tensor_type.shape.dim[0].dim_param = "batch"
            model.graph.output[0].type.tensor_type.ClearField("shape")
            model.graph.ClearField("value_info")
            self.wide = _session(model.SerializeToString())

    def __call__(self, obs: Any) -> Tensor:
        by_name = isinstance(obs, dict) and set(self.dtypes) <= set(obs)
        if isinstance(obs, dict) and not by_name and len(obs) > 1:
            raise InputError(
                f"has the inputs {list(self.dtypes)}. Export it with input_names from {list(obs)}."
            )
        parts = [obs[name] for name in self.dtypes] if by_name else tree_leaves(obs)
        if not self.batch:
            return self._run(parts)
        if self.wide is not None and not self.wide_is_checked and len(parts[0]) > max(self.batch, 8):
            self._check_wide([part[:256] for part in parts] if self.batch < 256 else parts)
        return self._run(parts, self.wide) if self.wide_is_checked else self._in_blocks_of(self.batch, parts)

    def _check_wide(self, parts: Sequence[Any]) -> None:
        expected = self._in_blocks_of(self.batch, parts)
        try:
            torch.testing.assert_close(self._run(parts, self.wide), expected, rtol=1e-4, atol=1e-4)
            self.wide_is_checked = True
        except Exception:  # The batch size is baked into the graph's constants.
            self.wide = None

    def _run(self, obs: Sequence[Any], session: Any = None) -> Tensor:
        pairs = zip(self.dtypes.items(), obs, strict=True)
        feed = {name: np.asarray(part).astype(dtype, copy=False) for (name, dtype), part in pairs}
        return torch.from_numpy((session or self.session).run(None, feed)[0])


def _session(content: bytes) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would spin, in every loaded graph's pool, on the cores that PyTorch needs between calls.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.log_severity_level = 4  # Its errors reach us as exceptions too.
    return onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
