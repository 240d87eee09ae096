"""The parent's side of a measuring back end: its worker, its time limits and its cache."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from profilers.costs.contractions import MATMULS
from profilers.measuring.cache import Cache, cache_key
from profilers.measuring.result import Measurement, decode, encode
from profilers.measuring.shortening import Shortened
from profilers.protocol import Settings, Source
from refine.ir.graph import Graph
from refine.ir.piece import Piece
from refine.support.errors import InputError
from refine.support.limits import DEFAULT_LIMITS
from refine.support.notes import Note
from refine.support.progress import LOGGER
from refine.support.worker import Worker, WorkerError

# Raise one when a change to the inputs or to the reading of captures makes earlier measurements wrong.
_CPU_METHOD, _ACCELERATOR_METHOD = 1, 2
_MOST_EVENTS = 400_000
# A run counts as hung after a minute, or after this many times what it should take.
_HUNG_S, _HUNG_FACTOR = 60, 300
_RELEASE_S = 20
_SWITCHED_OFF = re.compile(r"xla_gpu_enable_command_buffer=(\s|$)")
_DIVIDED_BY_FORMAT_1 = Note(
    "old-measurement",
    "A cached measurement is from a release that could give one kernel's time to another on a CPU. Its total holds.",
    "Measure again with --no-cache.",
)


class Unmeasurable(Exception):
    """This piece cannot be measured here. Others may."""


class MeasuredPiece(NamedTuple):
    shortened: Shortened
    measurement: Measurement
    capture: bytes
    op_ids: tuple[int, ...]  # the op behind each tag
    source: Source


class BackendSession:
    def __init__(self, backend: str, environment: Mapping[str, str], settings: Settings) -> None:
        self.notes: list[Note] = []
        self._settings = settings
        self._worker = Worker(backend, environment, settings.in_process)
        self._cache = Cache("measurements", settings.cache)
        self._program: tuple[Graph, bytes] | None = None
        self._arrays: Mapping[int, Any] = {}
        self._array_digests: dict[int, str] = {}
        self._loaded = False
        self._holds_tpu = False
        self._profiler_works = True

    @cached_property
    def device(self) -> dict[str, str]:
        return self._start()

    def close(self) -> None:
        if self._holds_tpu and self._worker.alive:
            # A TPU whose owner was killed stays locked for a while (jax issue 10192).
            with contextlib.suppress(WorkerError, InputError):
                self._call("release", seconds=_RELEASE_S)
        self._worker.close()
        self._cache.prune()
        if self._cache.problem:
            LOGGER.warning("The measurements were not cached: %s", self._cache.problem)

    def use(self, graph: Graph, module: bytes, arrays: Mapping[int, Any]) -> None:
        """`arrays` are the user's own, as NumPy's, by the ids of the graph's arguments."""
        # The worker walks the module itself, and needs only the graph's name and devices.
        self._program = graph._replace(main=graph.main._replace(ops=())), module
        if arrays is not self._arrays:
            self._array_digests = {id: hashlib.sha256(array.tobytes()).hexdigest() for id, array in arrays.items()}
        self._arrays, self._loaded = arrays, False

    def measure(self, shortened: Shortened, budget_s: float, alone: bool) -> MeasuredPiece:
        try:
            digest, op_ids = self._build(shortened.piece)
            key = self._key(digest, shortened.piece, alone)
            if entry := self._cache.get(key):
                value, capture = entry
                if (cached := decode(value)).runs:
                    if isinstance(value, list) and len(cached.kernels) > 1:
                        self.notes.append(_DIVIDED_BY_FORMAT_1)
                    return MeasuredPiece(shortened, cached, capture, op_ids, "cached")
            measurement, capture = self._run(shortened, budget_s, alone)
        except WorkerError as error:
            raise Unmeasurable(_reason(error)) from None
        # What a repaired installation would do better is not kept: neither a refusal nor a time with no capture.
        if self._profiler_works and not measurement.has_command_buffers:
            self._cache.put(key, encode(measurement), capture)
        return MeasuredPiece(shortened, measurement, capture, op_ids, "measured")

    def count(self, piece: Piece) -> dict[int, tuple[int, ...]]:
        """Runs the piece once, and gives what `refine.frontend.emit_counters` counts."""
        try:
            self._load_program()
            key = self._key(self._call("build_counting", piece), piece, alone=False)
            if entry := self._cache.get(key):
                counts = entry[0]
            else:
                self._call("compile")
                self._call("load_inputs")
                counts = self._call("counts")
                self._cache.put(key, counts)
        except WorkerError as error:
            raise Unmeasurable(_reason(error)) from None
        return {row["op"]: tuple(row["counts"]) for row in counts}

    def _start(self) -> dict[str, str]:
        try:
            device = dict(self._worker.call("start", self._settings, seconds=DEFAULT_LIMITS.seconds))
            self.notes += self._worker.call("notes", seconds=DEFAULT_LIMITS.seconds)
        except WorkerError as error:
            remedy = (
                "If this process already holds the device, measure in it (--in-process); or model one with --hardware."
            )
            raise InputError(f"The device could not be opened: {error}.", remedy) from None
        self._holds_tpu = device["platform"] == "tpu" and not self._settings.in_process
        return device

    def _call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        return self._worker.call(method, *arguments, seconds=seconds or self._settings.limits.seconds)

    def _key(self, digest: str, piece: Piece, alone: bool) -> str:
        method = _CPU_METHOD if self.device["platform"] == "cpu" else _ACCELERATOR_METHOD
        own = [f"{index}:{self._array_digests[t.id]}" for index, t in enumerate(piece.inputs) if t.id in self._arrays]
        # The user's own process may have FFI handlers that a worker lacks.
        return cache_key(method, digest, self.device, alone, self._settings.budget_s, self._settings.in_process, *own)

    def _load_program(self) -> None:
        assert self._program and self.device
        if not self._worker.alive:
            self._start()
            self._loaded = False
        if not self._loaded:
            self._call("take_program", *self._program)
            for id, array in self._arrays.items():
                self._call("take_array", id, array)
            self._loaded = True

    def _build(self, piece: Piece) -> tuple[str, tuple[int, ...]]:
        self._load_program()
        digest, op_ids = self._call("build", piece)
        return digest, op_ids

    def _run(self, shortened: Shortened, budget_s: float, alone: bool) -> tuple[Measurement, bytes]:
        limit = self._settings.limits.seconds
        self._call("check_room", _least_bytes(shortened.piece))
        if shortened.estimate_s > limit / 2:
            raise Unmeasurable(f"one run would take about {shortened.estimate_s:,.0f} s; see --limit seconds")
        if limit <= DEFAULT_LIMITS.seconds:
            limit = min(limit, max(_HUNG_S, _HUNG_FACTOR * shortened.estimate_s))
        most_runs = max(5, min(self._settings.most_runs, _MOST_EVENTS // max(shortened.ops, 1)))
        self._call("compile")
        self._call("load_inputs")
        self._call("warm_up", budget_s, seconds=limit + budget_s)
        if not self._profiler_works:
            return self._call("clock", budget_s, most_runs, seconds=limit + budget_s), b""
        try:
            measurement, capture = self._call("run", budget_s, most_runs, alone, seconds=limit + budget_s)
        except WorkerError as error:
            if error.timed_out:
                raise
            return self._without_profiler(shortened, budget_s, alone, error)
        if measurement.has_command_buffers or (capture and self._may_use_command_buffers()):
            lengths = [seconds + measurement.placeholders_s for seconds in measurement.runs]
            # If this fails the total still stands, and the ledger reports it as unattributed.
            with contextlib.suppress(WorkerError):
                self._call("compile_without_command_buffers")
                measurement, capture = self._call("divide", lengths, budget_s, seconds=limit + budget_s)
        return self._with_work(measurement), capture

    def _may_use_command_buffers(self) -> bool:
        """On a GPU they are the default, and how their kernels are named differs between versions of XLA."""
        settings = f"{self.device.get('flags', '')} {self.device.get('environment', '')}"
        return self.device["platform"] in ("cuda", "rocm") and not _SWITCHED_OFF.search(settings)

    def _without_profiler(
        self, shortened: Shortened, budget_s: float, alone: bool, error: WorkerError
    ) -> tuple[Measurement, bytes]:
        """The piece ran in its warm-up, so the profiler is the likely cause, as in jax issue 40260."""
        self._profiler_works = False
        try:
            self._build(shortened.piece)
            clocked = self._run(shortened, budget_s, alone)
        except WorkerError:
            self._profiler_works = True
            raise
        sentence = (
            f"The profiler failed ({str(error).rstrip('.')}), so wall time is used. It includes the launch and the "
            "placeholders for collectives, and is divided among regions by their modelled cost."
        )
        self.notes.append(Note("wall-time", sentence))
        return clocked

    def _with_work(self, measurement: Measurement) -> Measurement:
        """Times are worth having even if the kernels' work cannot be read."""
        try:
            names = [kernel.name for kernel in measurement.kernels]
            work = self._call("compiled_work", names) if names and self._worker.alive else {}
        except (WorkerError, InputError):
            return measurement
        kernels = tuple(kernel._replace(work=work.get(kernel.name)) for kernel in measurement.kernels)
        return measurement._replace(kernels=kernels)


def _least_bytes(piece: Piece) -> int:
    """What the piece needs however it is compiled."""
    donated = sum(piece.inputs[index].nbytes for index in piece.aliases())
    largest = max((tensor.nbytes for op in piece.ops if op.name in MATMULS for tensor in op.results), default=0)
    return max(largest, sum(tensor.nbytes for tensor in (*piece.inputs, *piece.outputs)) - donated)


def _reason(error: WorkerError) -> str:
    return f"{error}; see --limit seconds" if error.timed_out else str(error)
