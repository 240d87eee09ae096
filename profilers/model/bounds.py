"""A kernel's time, in the parts that a what-if can change."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

# Times are stored in full, so a difference beyond this is no rounding error.
_SAME = 1.000001


class KernelFigures(Protocol):
    """What a profile's kernel, or a row of a summary's, holds of its bounds."""

    @property
    def time_s(self) -> float: ...
    @property
    def compute_s(self) -> float | None: ...
    @property
    def memory_s(self) -> float | None: ...
    @property
    def launch_s(self) -> float | None: ...
    @property
    def knee(self) -> float | None: ...
    @property
    def work(self) -> str: ...
    @property
    def error(self) -> float | None: ...


@dataclass(frozen=True)
class Bounds:
    """What a kernel would take if only its arithmetic, or only its traffic, held it up, and how the two combine.

    Attributes:
        compute_s: The arithmetic alone.
        memory_s: The traffic alone.
        launch_s: What no faster unit would shorten: the launch, and filling and draining the pipeline.
        knee: The power of the norm that joins arithmetic and traffic: 1 adds them, 2 is the root of the sum of their
            squares, and None takes the longer, as the textbook's roofline does.
        work: The class of kernel, such as `gemm` or `attention`.
        error: The median relative error of this class on this chip, on timings that no fit saw. None if unknown.

    Example:
        Bounds(3e-6, 4e-6, 1e-6, knee=2).time_s  # 6e-6
    """

    compute_s: float
    memory_s: float
    launch_s: float
    knee: float | None = None
    work: str = ""
    error: float | None = None

    @cached_property
    def busy_s(self) -> float:
        """The time without the launch."""
        longer, shorter = max(self.compute_s, self.memory_s), min(self.compute_s, self.memory_s)
        if self.knee is None or not shorter:
            return longer
        return longer * math.pow(1 + (shorter / longer) ** self.knee, 1 / self.knee)

    @property
    def time_s(self) -> float:
        return self.launch_s + self.busy_s

    def scaled(self, flops: float = 1, bandwidth: float = 1, launch: float = 1) -> "Bounds":
        """On hardware whose arithmetic, memory and launches are so many times as fast."""
        parts = self.compute_s / flops, self.memory_s / bandwidth, self.launch_s / launch
        return Bounds(*parts, self.knee, self.work, self.error)

    @classmethod
    def of(cls, kernel: KernelFigures) -> "Bounds | None":
        """The bounds that a kernel was timed by, or None if it was not modelled."""
        if kernel.compute_s is None or kernel.memory_s is None:
            return None
        longer_s = max(kernel.compute_s, kernel.memory_s)
        launch_s = max(kernel.time_s - longer_s, 0.0) if kernel.launch_s is None else kernel.launch_s
        knee = kernel.knee
        # Format 1 of the summary stored no knee, and its model's only rounded one was 2.
        if knee is None and kernel.time_s - launch_s > longer_s * _SAME:
            knee = 2.0
        return cls(kernel.compute_s, kernel.memory_s, launch_s, knee, kernel.work, kernel.error)
