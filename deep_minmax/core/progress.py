"""How long work tells its caller where it is."""

from typing import Protocol


class Observer(Protocol):
    """Receives progress. The terminal's bar and TensorBoard are observers."""

    def progress(self, task: str, done: int, total: int) -> None:
        """`done` of `total` units of `task` are finished."""

    def metrics(self, estimator: str, policy: str, step: int, values: dict[str, float]) -> None:
        """One policy's training metrics at one step."""
