"""`--compiler xla`: a program's graph as XLA's own GPU or TPU compiler makes it."""

import hashlib
from dataclasses import asdict

from hespas_rt.choices import Choices
from hespas_rt.units import size
from profilers.hardware.spec import Hardware
from profilers.measuring.cache import Cache, cache_key
from refine.compiling.chips import chips
from refine.compiling.compiler import compile_module, compiler_identity
from refine.compiling.flags import parse_flags, recipe_flags
from refine.compiling.job import Compiled, CompileJob
from refine.ir.graph import CompilerMemory, Graph, nested
from refine.ir.request import Request
from refine.program import Program
from refine.support.errors import InputError
from refine.support.notes import Note, has_code

# Raise it when a change here makes the compiler give another answer, so that cached ones are not used.
_METHOD = 2


def compiled_graph(program: Program, choices: Choices) -> Graph:
    """The scheduled graph, with the compiler's memory. Where there is no schedule to use, it is the model's graph."""
    job = compile_job(choices)
    identity = compiler_identity(job.platform)
    request = choices.request._replace(preferred_platform=job.platform)
    module, notes = program.static_module(request)
    notes = tuple(note for note in notes if not has_code([note], "unportable-calls"))  # it is compiled for its own chip
    compiled = _cached(module, program.name, job, identity, choices)

    def modelled(why: Note) -> Graph:
        graph, _ = program.graph(request, choices.target)
        return graph.with_notes(why)._replace(compiler_memory=compiled.memory)

    if note := _why_unscheduled(compiled, job):
        return modelled(note)
    try:
        with Program(compiled.hlo, choices.settings.limits, name=program.name) as scheduled:
            graph, _ = scheduled.graph(Request(mesh=compiled.mesh), choices.target)
    except InputError as error:  # the user did not write this module, and cannot mend it
        sentence = f"The compiler's output could not be read, so only the memory is its own. {error.cause}"
        return modelled(Note("compiler-unreadable", sentence))
    names = tuple(name for name, _, _ in program.arguments())
    if len(names) == len(graph.main.arguments):
        graph = graph._replace(argument_names=names)
    graph = graph.with_notes(*notes, *_workspace_notes(graph), *_recomputation_notes(graph, job))
    return graph._replace(compiler_memory=compiled.memory)


def compile_job(choices: Choices) -> CompileJob:
    """Refuses the choices that the compiler cannot serve."""
    hardware = choices.settings.hardware
    if hardware is None or choices.profiler != "roofline":
        raise InputError(
            "--compiler xla compiles for hardware that is modelled; a measured run is compiled on its device anyway.",
            "Give --hardware, and leave out --profiler.",
        )
    if choices.as_written:
        raise InputError("--compiler xla fuses, and --no-fusion asks that nothing does.", "Leave out one of them.")
    chip = chips().get(hardware.name)
    if chip is None or not hardware.memory_bytes:
        raise InputError(
            f"XLA cannot compile for {hardware.name} with no device.",
            f"Leave out --compiler xla, or choose from: {', '.join(chips())}.",
        )
    recipe = recipe_flags(chip) if choices.overlap == "recipe" else ()
    return CompileJob(
        hardware=hardware.name,
        chip=chip,
        memory_bytes=round(hardware.memory_bytes),
        memory_bandwidth=round(hardware.memory_bandwidth),
        devices=choices.request.devices,
        devices_per_host=_devices_per_host(hardware),
        slices=choices.slices,
        slice_shape=_slice_shape(choices.slice_shape),
        flags=parse_flags([*recipe, *choices.settings.compiler_flags]),
    )


def _devices_per_host(hardware: Hardware) -> int:
    return (hardware.links[0].devices if hardware.links else None) or CompileJob.devices_per_host


def _slice_shape(text: str | None) -> tuple[int, ...]:
    sizes = text.lower().split("x") if text else []
    if not all(size.strip().isdecimal() for size in sizes):
        raise InputError(f"--slice-shape is {text!r}.", "Write it like 4x4x8.")
    return tuple(map(int, sizes))


def _cached(module: bytes, name: str, job: CompileJob, identity: dict[str, str], choices: Choices) -> Compiled:
    cache = Cache("compiled", choices.settings.cache)
    key = cache_key(_METHOD, hashlib.sha256(module).hexdigest(), asdict(job), identity)
    if entry := cache.get(key):
        value, hlo = entry
        mesh = tuple((axis, count) for axis, count in value["mesh"])
        return Compiled(hlo, CompilerMemory(**value["memory"]), mesh, value["slices"])
    compiled = compile_module(module, name, job, choices.settings.limits)
    cache.put(
        key, {"memory": compiled.memory._asdict(), "mesh": compiled.mesh, "slices": compiled.slices}, compiled.hlo
    )
    cache.prune()
    return compiled


def _why_unscheduled(compiled: Compiled, job: CompileJob) -> Note | None:
    memory = compiled.memory
    if memory.exhausted_capacity is not None:
        return Note(
            "compiler-out-of-memory",
            f"XLA's compiler ran out of memory: it needs {size(memory.device_bytes)} on each device, and "
            f"{job.hardware} gives it {size(memory.exhausted_capacity)}. It made no schedule, so the times are the "
            "model's.",
            "Shard or recompute more.",
        )
    if compiled.slices > 1:
        return Note(
            "compiler-several-slices",
            "Between slices XLA leaves collectives to the hosts, so only the memory is the compiler's, not the times.",
        )
    return None


def _recomputation_notes(graph: Graph, job: CompileJob) -> list[Note]:
    """XLA's HloRematerialization puts `.remat` in the names of the instructions that it repeats."""
    repeated = (op for op in nested(graph.main.ops) if ".remat" in op.instruction)
    if not any(inner.dims or inner.target for op in repeated for inner in nested((op,))):
        return []
    sentence = "XLA recomputes some matmuls to stay within its memory budget, so the step is slower and its peak lower."
    remedy = "Shard or offload more."
    if job.platform == "cuda":
        remedy = "Recipes turn that off: --compiler-flag xla_disable_hlo_passes=rematerialization"
    return [Note("compiler-recomputes", sentence, remedy)]


def _workspace_notes(graph: Graph) -> list[Note]:
    if not any(op.target.startswith("__cudnn") for op in nested(graph.main.ops)):
        return []
    sentence = "cuDNN chooses its algorithms on the device, so their scratch memory is not in the compiler's peak."
    return [Note("library-workspace", sentence)]
