"""The programs of a reference model, lowered for hardware that need not be there."""

import os
from dataclasses import dataclass
from typing import Any

from hespas_rt.models.architecture import Architecture
from hespas_rt.models.choices import DEFAULT_CAPACITY, ServingChoices, TrainingChoices, why_invalid
from hespas_rt.options import Options
from hespas_rt.targets import target
from profilers.hardware.catalogue import find_hardware
from profilers.hardware.spec import Hardware
from refine.support.errors import InputError
from refine.support.notes import Note

HardwareName = str | os.PathLike[str]
_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}


@dataclass(frozen=True)
class ReferenceProgram:
    """Pass it on as `hespas_rt.estimate(built.program, **built.options)`, or likewise to `trace`."""

    program: Any  # a `jax.stages.Lowered`, which does not pickle
    options: Options
    notes: tuple[Note, ...]  # what was assumed in building it


def training_program(model: Architecture, choices: TrainingChoices, hardware: HardwareName) -> ReferenceProgram:
    """Build one training step: every microbatch forward and backward, and AdamW. No weight is allocated.

    Args:
        model: From `read_config`.
        choices: The parallelism, batch, recomputation and precision.
        hardware: A preset's name or a hardware file, for a GPU or a TPU.

    Returns:
        The program, and the options to trace it with.

    Raises:
        InputError: The choices do not suit the model or the hardware.

    Example:
        built = training_program(read_config("config.json"), TrainingChoices(sequence=8192, fsdp=64), "H100")
        hespas_rt.estimate(built.program, **built.options).step_time_s
    """
    chip = _checked(model, choices, hardware)
    rate = {"fp8": "f8", "int8": "i8"}.get(choices.precision)
    if rate and rate not in chip.matmul_flops:
        raise InputError(f"{chip.name} has no {choices.precision} matmul.", "Train in bf16 on it.")
    notes = list(model.notes)
    if model.has_dropout:
        notes.append(Note("config-left-out", "The config's dropout is left out of the training step."))
    if choices.expert > 1 and choices.capacity is None:
        sentence = f"With expert parallelism, each expert has room for {DEFAULT_CAPACITY} times its balanced share."
        notes.append(Note("assumed-capacity", sentence))

    from hespas_rt.models.reference.devices import kernels_for
    from hespas_rt.models.reference.training import Training

    with target(hardware) as (device,):
        program = Training(model, choices, kernels_for(device)).traced().lower()
    return ReferenceProgram(program, _options(hardware, choices.tokens), tuple(notes))


def prefill_program(model: Architecture, choices: ServingChoices, hardware: HardwareName) -> ReferenceProgram:
    """Build the step that reads one prompt in each replica, fills its cache and picks its first token.

    It does not depend on the batch or the context. The arguments, result and errors are those of `training_program`.

    Example:
        built = prefill_program(model, ServingChoices(prompt=1024, context=2048, tp=8), "H100")
    """
    return _serving_program(model, choices, hardware, is_prefill=True)


def decode_program(model: Architecture, choices: ServingChoices, hardware: HardwareName) -> ReferenceProgram:
    """Build the step that gives each sequence of the batch one token, halfway through its generation.

    The cache has room for the whole context. The arguments, result and errors are those of `training_program`.

    Example:
        built = decode_program(model, ServingChoices(prompt=1024, context=2048, tp=8, batch=32), "H100")
    """
    return _serving_program(model, choices, hardware, is_prefill=False)


def _serving_program(
    model: Architecture, choices: ServingChoices, hardware: HardwareName, is_prefill: bool
) -> ReferenceProgram:
    chip = _checked(model, choices, hardware)
    has_fp8 = "f8" in chip.matmul_flops
    notes = list(model.notes)
    if choices.weights == "fp8" and not has_fp8:
        notes.append(Note("widened-matmul", f"{chip.name} has no fp8 matmul, so fp8 weights are multiplied in bf16."))
    if model.experts:
        sentence = (
            "Each token is taken to pick its experts at random, all equally often. Real routing and engines differ: "
            "published times of models with experts were missed by 8% to 62%, at each model's median."
        )
        notes.append(Note("assumed-routing", sentence))

    from hespas_rt.models.reference.devices import kernels_for
    from hespas_rt.models.reference.kernels import LibraryKernels
    from hespas_rt.models.reference.serving import Decoding, Prefill

    if is_prefill:
        with target(hardware) as (device,):
            program = Prefill(model, choices, kernels_for(device), has_fp8).traced().lower()
    else:
        # Nothing here asks for a device, and outside `target` JAX keeps what it traced for earlier candidates.
        traced = Decoding(model, choices, LibraryKernels(), has_fp8).traced()
        program = traced.lower(lowering_platforms=(chip.platform or _PLATFORMS[chip.family],))
    tokens = choices.prompt * choices.data if is_prefill else choices.batch
    return ReferenceProgram(program, _options(hardware, tokens), tuple(notes))


def _checked(model: Architecture, choices: TrainingChoices | ServingChoices, hardware: HardwareName) -> Hardware:
    if reason := why_invalid(model, choices):
        raise InputError(reason, "Change that choice.")
    chip = find_hardware(hardware)
    if chip.family not in _PLATFORMS:
        raise InputError(f"{chip.name} is neither a GPU nor a TPU.", "Give the model as a Python file.")
    return chip


def _options(hardware: HardwareName, tokens: int) -> Options:
    return {"hardware": hardware, "overlap": "recipe", "tokens": tokens}
