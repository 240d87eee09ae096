"""The worker's side of the PJRT profiler."""

import contextlib
import importlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp

from profilers.measuring import _jax, sampling
from profilers.measuring.backend import Backend, too_large
from profilers.measuring.capture.work import kernel_work
from profilers.measuring.inputs import InputPattern
from profilers.measuring.pjrt.attribution import attribute
from profilers.measuring.pjrt.client import compile_options, fallback_notes, free_bytes, open_client
from profilers.measuring.pjrt.options import MEMORY_FRACTION
from profilers.measuring.pjrt.recording import record
from profilers.measuring.result import Measurement
from profilers.protocol import Settings
from refine.frontend import mlir
from refine.ir.graph import nested
from refine.ir.piece import Piece
from refine.support.errors import InputError, first_line
from refine.support.notes import Note

NO_COMMAND_BUFFERS = "xla_gpu_enable_command_buffer="
_NOTHING = b"func.func @main() { return }"
_CAPTURED_RUNS = 5
# A host's speed comes and goes in bursts, so a few runs in a row can agree with each other and still be untypical.
_CLOCKED_S = 0.6


class PjrtBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self._settings = Settings()
        self._client: Any = None
        self._device: Any = None
        self._executable: Any = None
        self._arguments: list[Any] = []
        self._aliases: dict[int, int] = {}

    def start(self, settings: Settings) -> dict[str, str]:
        self._client, described = open_client(settings)
        self._device, self._settings = self._client.local_devices()[0], settings
        try:
            if settings.compiler_flags:
                _jax.compile_module(self._client, _NOTHING, [self._device], self._options())
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"XLA refuses a --compiler-flag: {first_line(error)}", "Write each like xla_name=value."
            ) from None
        return described

    def notes(self) -> list[Note]:
        return fallback_notes(self._client, self._settings)

    def release(self) -> None:
        """Close the client, so that the next process finds the device free."""
        self._client = self._device = self._executable = None
        self._arguments = []
        jax.extend.backend.clear_backends()

    def _options(self, *more_flags: str) -> Any:
        return compile_options([self._device], 1, (*self._settings.compiler_flags, *more_flags))

    def free_bytes(self) -> int:
        return free_bytes(self._device)

    def check_room(self, needed: int) -> None:
        """An accelerator's allocator fails cleanly, so all that it may take is used."""
        self._arguments = []
        if self._device.platform == "cpu":
            super().check_room(needed)
        elif needed > (free := self.free_bytes()):
            share = f" in the share that {MEMORY_FRACTION} allows" if self._device.platform == "gpu" else ""
            raise MemoryError(too_large(needed, free) + share)

    def compile(self, *more_flags: str) -> None:
        self._executable, options = None, self._options(*more_flags)
        load_kernel_runtimes(self._piece)
        if self._device.platform == "cpu" and any(op.comm for op in nested(self._piece.ops)):
            # jaxlib 0.10's CPU compiler drops barriers before it fuses, and would fuse across the placeholders.
            debug = options.executable_build_options.debug_options
            debug.xla_disable_hlo_passes = ",".join(
                filter(None, (debug.xla_disable_hlo_passes, "cse_barrier_expander"))
            )
        self._executable = _jax.compile_module(
            self._client, mlir.bytecode(self._emitted.module), [self._device], options
        )

    def compile_without_command_buffers(self) -> None:
        self.compile(NO_COMMAND_BUFFERS)

    def load_inputs(self) -> None:
        self.check_room(needed_bytes(self._executable))
        is_host = self._device.platform == "cpu"
        with jax.enable_x64(True):
            # A buffer that still belongs to NumPy could not be donated.
            self._arguments = [
                jax.device_put(pattern.array(), self._device, may_alias=False)
                if is_host
                else filled_on_device(pattern, self._device)
                for pattern in self._inputs()
            ]
        jax.block_until_ready(self._arguments)
        self._aliases = self._piece.aliases()

    def step(self) -> Sequence[Any]:
        """Like a training loop, it feeds each donated buffer's successor back in."""
        results = [shards[0] for shards in _jax.execute(self._executable, self._arguments)]
        for argument, result in self._aliases.items():
            self._arguments[argument] = results[result]
        return results

    def run(self, budget_s: float, most_runs: int, alone: bool) -> tuple[Measurement, bytes]:
        if alone or self._device.platform != "cpu":
            samples, capture = record(self.step, lambda run: sampling.observe(run, budget_s, most_runs))
            return attribute(capture, self._proto(), samples), capture
        # On a CPU the profiler shares the step's cores and heap, and slows it by up to a fifth. So the clock times runs
        # without it, and the capture of a few more only divides them.
        most_clocked = max(most_runs - _CAPTURED_RUNS, _CAPTURED_RUNS)
        clocked = sampling.repeat(self.step, 0.75 * budget_s, most_clocked, _CLOCKED_S, fits_in_heap(self._executable))
        return self._divided(clocked, budget_s)

    def divide(self, lengths: Sequence[float], budget_s: float) -> tuple[Measurement, bytes]:
        """Runs that were timed with command buffers, divided by a capture of what has since been compiled without."""
        self.step()
        return self._divided(lengths, budget_s)

    def _divided(self, lengths: Sequence[float], budget_s: float) -> tuple[Measurement, bytes]:
        samples, capture = record(self.step, lambda run: sampling.observe(run, 0.25 * budget_s, _CAPTURED_RUNS))
        return attribute(capture, self._proto(), samples, lengths), capture

    def _proto(self) -> bytes:
        try:
            return _jax.compiled_proto(self._executable)
        except RuntimeError:  # a plugin need not show what it compiled
            return b""

    def compiled_work(self, names: Sequence[str]) -> dict[str, dict[str, int]]:
        return kernel_work(self._proto(), names)


def load_kernel_runtimes(piece: Piece) -> None:
    """Importing Mosaic GPU tells the plugin where the library is that its kernels link against."""
    if any(op.target.startswith("mosaic_gpu") for op in nested(piece.ops)):
        # With no CUDA plugin it fails, and the compiler then names the custom call that it lacks.
        with contextlib.suppress(ImportError):
            importlib.import_module("jax.experimental.mosaic.gpu")


def filled_on_device(pattern: InputPattern, device: Any) -> Any:
    """Only the pattern crosses from the host, which would take 1.7 s a GiB to fill the array itself."""
    if pattern.values.size >= math.prod(pattern.shape):
        return jax.device_put(pattern.array(), device, may_alias=False)
    return _resize()(jax.device_put(pattern.values, device), pattern.shape)


@cache
def _resize() -> Any:
    return jax.jit(jnp.resize, static_argnums=1)


def fits_in_heap(executable: Any) -> bool:
    """Whether the allocator will come to keep a run's buffers. It gives back what exceeds twice the largest."""
    try:
        sizes = executable.get_compiled_memory_stats()
    except RuntimeError:
        return False
    fresh_results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return bool(fresh_results <= sizes.temp_size_in_bytes < sampling.KEPT_BYTES)


def needed_bytes(executable: Any) -> int:
    try:
        sizes = executable.get_compiled_memory_stats()
    except RuntimeError:
        return 0
    buffers = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(buffers + sizes.temp_size_in_bytes)
