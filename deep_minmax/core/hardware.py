"""Which device does the work, at what precision, and how much fits on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from deep_minmax.core.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else CPU
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device is {name!r}. Give auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(
            f"device is {str(name)!r}, but PyTorch {torch.__version__} finds {found} CUDA GPUs here. "
            "Use device=auto or device=cpu, or install a CUDA build of PyTorch."
        )
    return device


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)


def chunk_rows(device: torch.device) -> int:
    """Rows for one pass of a network: enough to fill a GPU, and few enough for a CPU's cache."""
    return 2**17 if device.type == "cuda" else 2**11


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Undo the modes of a caller's own training script, in which ours would crash or lose its precision."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                modes.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def matmul_precision(reduced: bool) -> Iterator[None]:
    """TF32 on a GPU and bfloat16 on a CPU that has it, or else plain float32. Tensors stay float32."""
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision = "tf32" if reduced else "ieee"
    has_bfloat16 = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    cpu.fp32_precision = "bf16" if reduced and has_bfloat16 else "ieee"
    try:
        yield
    finally:
        gpu.fp32_precision, cpu.fp32_precision = before


def hidden_dtype(like: torch.Tensor) -> torch.dtype:
    """bfloat16 where `matmul_precision` has chosen it. Keeping activations in it saves converting them."""
    chosen = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return torch.bfloat16 if like.is_cpu and chosen == "bf16" else torch.float32
