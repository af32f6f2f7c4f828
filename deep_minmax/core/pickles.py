"""Reading a pickle as data. Nothing that it names is imported or called, not even NumPy."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Inert:
    """Stands in for any class or function, and keeps what the pickle gave it."""

    origin = ""  # "module.name".
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any, **_: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "Inert":
        return self

    def append(self, *_: Any) -> None:
        """Containers that we don't know stay empty."""

    __setitem__ = append


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return type("Ordered", (OrderedDict,), {})  # A pickle could set the real class's attributes.
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})


def read_pickle(content: bytes) -> Any:
    """Plain values as they were, and an `Inert` for every other object."""
    return _Reader(io.BytesIO(content), encoding="latin1").load()


def as_array(value: Any) -> NDArray[Any]:
    """The array or number that a value from `read_pickle` stands for."""
    if isinstance(value, int | float):
        return np.asarray(value)
    kind = value.origin.rpartition(".")[2] if isinstance(value, Inert) else type(value).__name__
    if kind == "_reconstruct":
        shape, dtype, is_fortran, raw = value.state[-4:]
    elif kind == "_frombuffer":
        raw, dtype, shape, order = value.args[:4]
        is_fortran = order == "F"
    elif kind == "scalar":
        (dtype, raw), shape, is_fortran = value.args, (), False
    else:
        raise ValueError(f"it holds a {kind} where an array belongs")
    if isinstance(raw, Inert):  # Protocol 2 writes bytes as a call that encodes text.
        raw = raw.args[0]
    numbers = np.frombuffer(
        raw.encode("latin1") if isinstance(raw, str) else raw, dtype.state[1] + dtype.args[0]
    )
    return numbers.reshape(shape, order="F" if is_fortran else "C").copy()
