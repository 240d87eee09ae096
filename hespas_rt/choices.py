"""The options of one job, checked and typed. The keyword arguments of the API go no further than this."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from hespas_rt.options import FilePath, Options, check_budget, count_of, limits_of, listed, request_of
from hespas_rt.prepare import Assumptions
from profilers.hardware.catalogue import find_hardware
from profilers.hardware.spec import rate_key
from profilers.protocol import Settings
from refine.ir.graph import Graph
from refine.ir.request import Request
from refine.passes.target import Target
from refine.scheduling.regions import check_split
from refine.support.errors import InputError, suggest
from refine.support.notes import Note
from traces.simulation.network.spec import DeviceLayout

OVERLAPS = ("default", "recipe")
COMPILERS = ("model", "xla")
_UNUSED_FLAGS = {
    "roofline": ("--plugin", "--ffi-library", "--device", "--isolate", "--compiler-flag", "--profiler-option"),
    "iree": ("--plugin", "--ffi-library", "--profiler-option"),
    "pjrt": ("--profiler-option",),
}


@dataclass(frozen=True)
class Choices:
    """Each field is the option of the same name, or a group of them. `settings` are what a profiler is given."""

    settings: Settings
    request: Request
    profiler: Any  # a name, or a callable from Settings to a Profiler
    network: FilePath | None
    slices: int | None
    slice_shape: str | None
    split: str
    overlap: str
    compiler: str
    assumptions: Assumptions
    strict: bool
    traces: bool | None
    tokens: int | None
    price: float | None
    as_written: bool = False  # no compiler is imitated: collectives stay as they are, in the program's order

    @classmethod
    def of(cls, options: Options, as_written: bool = False) -> "Choices":
        settings = settings_of(options)
        profiler = options.get("profiler") or ("roofline" if settings.hardware else "pjrt")
        slice_shape = options.get("slice_shape")
        return cls(
            settings=settings,
            request=request_of(options),
            profiler=profiler.strip().lower() if isinstance(profiler, str) else profiler,
            network=options.get("network"),
            slices=count_of(options, "slices", 1),
            slice_shape=None if slice_shape is None else str(slice_shape),
            split=check_split(options.get("split", "overlap")),
            overlap=_one_of(options.get("overlap"), OVERLAPS, "--overlap"),
            compiler=_one_of(options.get("compiler"), COMPILERS, "--compiler"),
            assumptions=Assumptions.of(options),
            strict=options.get("strict", False),
            traces=options.get("traces"),
            tokens=count_of(options, "tokens", 1),
            price=_price(options.get("price")),
            as_written=as_written or not settings.fusion,
        )

    @property
    def profiler_name(self) -> str:
        return self.profiler if isinstance(self.profiler, str) else getattr(self.profiler, "__name__", "custom")

    @property
    def target(self) -> Target:
        hardware, is_recipe, fill = self.settings.hardware, self.overlap == "recipe", self.assumptions.fill
        if hardware is None or self.profiler != "roofline":
            return Target(as_written=self.as_written, recipe=is_recipe, fill=fill)
        matmul_types = frozenset(map(rate_key, hardware.matmul_flops))
        return Target(hardware.family, hardware.name, matmul_types, self.as_written, is_recipe, fill)

    def ignored_flags(self) -> tuple[Note, ...]:
        """Warnings for the flags that were given, and that a built-in profiler has no use for."""
        name, settings = self.profiler_name, self.settings
        if name not in _UNUSED_FLAGS:
            return ()
        if name != "roofline" and not settings.fusion:
            raise InputError("--no-fusion is for the roofline; a measured program is fused.", "Leave it out.")
        given = {
            "--plugin": settings.plugin,
            "--ffi-library": settings.ffi_libraries,
            "--device": settings.device,
            "--isolate": settings.isolate,
            "--compiler-flag": settings.compiler_flags and self.compiler != "xla",
            "--profiler-option": settings.options,
        }
        unused = [flag for flag in _UNUSED_FLAGS[name] if given[flag]]
        notes = [Note("ignored-flag", f"{flag} has no effect with --profiler {name}.") for flag in unused]
        target = self.target
        if target.recipe and (target.as_written or not target.is_accelerator or self.split != "overlap"):
            sentence = "--overlap recipe orders only a modelled GPU or TPU step, with fusion and the default split."
            notes.append(Note("ignored-flag", sentence))
        return tuple(notes)

    def check_strict(self, notes: Sequence[Note]) -> None:
        # Shares borrowed from a related chip are no choice of the user's, so nothing could settle that warning.
        warnings = [note for note in notes if note.code != "borrowed-fit"]
        if self.strict and warnings:
            listing = "".join(f"\n- {warning}" for warning in warnings)
            raise InputError(
                f"--strict allows no assumptions, and these were made:{listing}", "Settle each, or drop --strict."
            )

    def layout(self, graph: Graph) -> DeviceLayout:
        if self.slices and graph.devices % self.slices:
            raise InputError(
                f"--slices is {self.slices:,}, which does not divide the {graph.devices:,} devices of {graph.name}.",
                "Give the number of equal slices that the devices form.",
            )
        return DeviceLayout(
            mesh=graph.mesh, slices=self.slices, slice_shape=self.slice_shape, recipe=self.target.recipe
        )


def settings_of(options: Options) -> Settings:
    hardware, plugin, budget = options.get("hardware"), options.get("plugin"), options.get("budget")
    if budget is not None:
        check_budget(budget)
    return Settings(
        hardware=None if hardware is None else find_hardware(hardware, limits_of(options)),
        fusion=options.get("fusion", True),
        isolate=options.get("isolate", False),
        budget_s=budget or Settings.budget_s,
        most_runs=1000 if budget else Settings.most_runs,
        cache=options.get("cache", True),
        device=options.get("device"),
        plugin=None if plugin is None else os.fspath(plugin),
        ffi_libraries=listed(options.get("ffi_libraries")),
        compiler_flags=listed(options.get("compiler_flags")),
        in_process=options.get("in_process", False),
        options=options.get("profiler_options") or {},
        limits=limits_of(options),
    )


def _one_of(given: object, known: tuple[str, ...], flag: str) -> str:
    """The first is the default."""
    word = known[0] if given is None else str(given).strip().lower()
    if word not in known:
        raise InputError(f"{flag} cannot be '{given}'.", suggest(word, known))
    return word


def _price(given: object) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < 1e9:
        raise InputError(f"--price is {given!r}.", "Give the dollars that one device costs for an hour, like 2.5.")
    return float(given)
