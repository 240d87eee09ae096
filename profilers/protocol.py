"""What a profiler is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from profilers.costs.cost import Cost
from profilers.costs.model import CostModel
from refine.ir.schedule import Region, Schedule
from refine.support.errors import InputError, first_line
from refine.support.limits import DEFAULT_LIMITS, Limits

if TYPE_CHECKING:
    from profilers.hardware.spec import Hardware

Source = Literal["measured", "cached", "modelled", "declared"]


@dataclass(frozen=True)
class Settings:
    """The user's choices. A profiler reads those that concern it."""

    hardware: "Hardware | None" = None
    fusion: bool = True
    isolate: bool = False
    budget_s: float = 10.0
    most_runs: int = 16  # a step that is not steady by then is on a busy machine; a stated budget lifts this
    cache: bool = True
    device: str | None = None  # a JAX platform or an IREE device
    plugin: str | None = None  # a PJRT plugin's library
    ffi_libraries: tuple[str, ...] = ()  # each PATH:TARGET=SYMBOL
    compiler_flags: tuple[str, ...] = ()
    in_process: bool = False
    limits: Limits = DEFAULT_LIMITS
    options: Mapping[str, object] = field(default_factory=dict)  # --profiler-option, for simulators and plug-ins


@dataclass(frozen=True)
class Timing:
    """The time of one occurrence of a region."""

    time_s: float
    source: Source
    samples: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class KernelTime:
    """One kernel: `time_s` and `cost` are for one of its `count` runs in a step."""

    name: str
    region: str
    count: float
    time_s: float
    source: Source
    cost: Cost | None = None
    scope: str = ""
    line: str = ""
    op_ids: tuple[int, ...] = ()  # the graph's ops that it came from
    compute_s: float | None = None  # if modelled: the time that its arithmetic alone would take
    memory_s: float | None = None  # and its traffic alone
    launch_s: float | None = None
    knee: float | None = None  # these three are as in profilers.model.bounds.Bounds
    work: str = ""
    error: float | None = None


@dataclass(frozen=True)
class Profile:
    """A region with no timing falls back to the roofline; `failures` may say why."""

    timings: Mapping[str, Timing]
    kernels: tuple[KernelTime, ...] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    device: Mapping[str, str] = field(default_factory=dict)  # `platform`, `kind`, and the versions of everything
    captures: tuple[bytes, ...] = ()  # XSpace protos
    statistics: Mapping[str, float] = field(default_factory=dict)
    model: str = ""  # the name and version of the kernel timer, if one was used
    hardware: "Hardware | None" = None  # the chip that a simulator stands for, unless --hardware names one


class Profiler(Protocol):
    """Made from Settings. It sees the whole schedule, because both fusion and measuring look across regions.

    It may also have `platform()`, the JAX platform that it times, and `close()`.
    """

    def profile(self, schedule: Schedule, costs: CostModel) -> Profile: ...


def region_by_region(schedule: Schedule, time: Callable[[Region], Timing]) -> Profile:
    """A Profile from a back end that times one region at a time. A region for which it raises falls back."""
    timings, failures = {}, {}
    for name, region in schedule.regions.items():
        try:
            timings[name] = time(region)
        except InputError:
            raise
        except Exception as error:
            failures[name] = first_line(error)
    return Profile(timings, failures=failures)
