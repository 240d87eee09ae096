"""How a model is trained or served, and why some ways cannot work."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hespas_rt.models.architecture import Architecture
from refine.support.errors import InputError, suggest

PRECISIONS = ("bf16", "fp8", "int8")
WEIGHT_FORMATS = ("bf16", "fp8", "int8", "int4")
CACHE_FORMATS = ("bf16", "fp8")
OFFLOADS = ("none", "inputs", "all")
# What a layer may keep for the backward pass, besides its input: the results of the query, key and value projections,
# of attention itself, of its output projection, and of the MLP's matmuls.
KEEPABLE = ("qkv", "context", "out", "mlp")
_NAMED_POLICIES = {"full": (), "minimal": ("qkv", "out", "mlp"), "none": KEEPABLE}
# Those worth searching, from the least recomputation to the least memory.
REMATS = ("none", "qkv+context+out", "qkv+context", "qkv+out", "qkv", "context", "out", "full")
# With expert parallelism every device sends each expert equally many rows: this many times its balanced share.
DEFAULT_CAPACITY = 1.25


@dataclass(frozen=True, kw_only=True)
class TrainingChoices:
    """One way to run a training step. The six kinds of parallelism multiply to the number of devices.

    Attributes:
        sequence: Tokens in a sequence.
        microbatch: Sequences that each of the `data * fsdp * expert` replicas works on at once.
        accumulation: Microbatches in a step. A pipeline has them in flight together.
        remat: `full`, `minimal`, `none`, or the tensors to keep, of `KEEPABLE`, joined by `+`.
        offload: What goes to the host's memory: `none`, each layer's `inputs`, or `all` that `remat` keeps too.
        precision: That of the layers' matmuls.
        capacity: An expert's rows, over its balanced share. None drops no token, or with expert parallelism is 1.25.
    """

    sequence: int
    microbatch: int = 1
    accumulation: int = 1
    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1
    pipeline: int = 1
    remat: str = "full"
    offload: str = "none"
    precision: str = "bf16"
    capacity: float | None = None

    def __post_init__(self) -> None:
        _check_counts(self)
        _check_word("offload", self.offload, OFFLOADS)
        _check_word("precision", self.precision, PRECISIONS)
        if self.remat not in _NAMED_POLICIES and not set(str(self.remat).split("+")) <= set(KEEPABLE):
            remedy = f"Give {', '.join(_NAMED_POLICIES)}, or some of {', '.join(KEEPABLE)} joined by +."
            raise InputError(f"remat is {self.remat!r}.", remedy)
        if self.capacity is not None and not (isinstance(self.capacity, int | float) and 0 < self.capacity < math.inf):
            raise InputError(f"capacity is {self.capacity!r}.", "Give a positive number, such as 1.25.")

    @property
    def mesh(self) -> dict[str, int]:
        """The axes' sizes, outermost first."""
        return {name: getattr(self, name) for name in ("data", "pipeline", "fsdp", "context", "expert", "tensor")}

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def replicas(self) -> int:
        """The groups of devices that work on different sequences."""
        return self.data * self.fsdp * self.expert

    @property
    def tokens(self) -> int:
        """In a step, on all devices together."""
        return self.replicas * self.microbatch * self.accumulation * self.sequence

    @property
    def kept(self) -> tuple[str, ...]:
        return _NAMED_POLICIES.get(self.remat, tuple(self.remat.split("+")))


@dataclass(frozen=True, kw_only=True)
class ServingChoices:
    """One way to serve, on `tp * data` devices.

    Attributes:
        tp: Devices that share each attention and dense matmul.
        expert: Groups of devices among which the experts are shared out. Each expert is split within its group.
        data: Replicas of attention, each with a share of the batch, which have their experts in common.
        batch: Sequences that are decoded together, in all replicas.
        prompt: Tokens in a prompt.
        context: Tokens in a finished sequence, its prompt among them.
        weights: `bf16`, `fp8` (with fp8 matmuls), `int8` or `int4` (weights only).
        cache: `bf16` or `fp8`.
    """

    prompt: int
    context: int
    batch: int = 1
    tp: int = 1
    expert: int = 1
    data: int = 1
    weights: str = "bf16"
    cache: str = "bf16"

    def __post_init__(self) -> None:
        _check_counts(self)
        _check_word("weights", self.weights, WEIGHT_FORMATS)
        _check_word("cache", self.cache, CACHE_FORMATS)
        if self.context <= self.prompt:
            cause = f"A context of {self.context} leaves no room after a prompt of {self.prompt}."
            raise InputError(cause, "The context counts the prompt and the generated tokens together.")

    @property
    def devices(self) -> int:
        return self.tp * self.data

    @property
    def generated(self) -> int:
        return self.context - self.prompt

    @property
    def replica_batch(self) -> int:
        return -(-self.batch // self.data)

    @property
    def mean_context(self) -> int:
        """The keys that a generated token attends to, on average."""
        return (self.prompt + self.context + 1) // 2


def _check_counts(choices: TrainingChoices | ServingChoices) -> None:
    for field in dataclasses.fields(choices):
        value = getattr(choices, field.name)
        if field.type is int and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
            raise InputError(f"{field.name} is {value!r}.", "Give a whole number, at least 1.")


def _check_word(name: str, word: str, known: tuple[str, ...]) -> None:
    if word not in known:
        raise InputError(f"{name} is {word!r}.", suggest(str(word), known))


def why_invalid(model: Architecture, choices: TrainingChoices | ServingChoices) -> str | None:
    """Say why a model cannot be run in some way. It is arithmetic only, and does not ask whether memory suffices.

    Args:
        model: From `read_config`.
        choices: A way to train or to serve.

    Returns:
        A sentence, or None if a program can be built.

    Example:
        why_invalid(model, TrainingChoices(sequence=8192, tensor=3))  # "tensor=3 does not divide the 64 heads."
    """
    if isinstance(choices, TrainingChoices):
        return next(_training_problems(model, choices), None)
    return next(_serving_problems(model, choices), None)


def _undivided(name: str, count: int, sizes: dict[str, int]) -> Iterator[str]:
    for what, size in sizes.items():
        if size % count:
            yield f"{name}={count} does not divide the {size} {what}."


def _dense_sizes(model: Architecture) -> dict[str, int]:
    sizes = {"heads": model.heads}
    if not all(layer.has_experts for layer in model.layers):
        sizes["features of the MLP"] = model.mlp
    if model.experts:
        sizes["features of the shared experts"] = model.experts.shared_mlp
    return sizes


def _expert_problems(model: Architecture, expert: int, split_name: str, split: int) -> Iterator[str]:
    if model.experts:
        yield from _undivided("expert", expert, {"experts": model.experts.count})
        yield from _undivided(split_name, split, {"features of an expert": model.experts.mlp})
    elif expert > 1:
        yield f"expert={expert} needs experts, and the model has none."


def _position_problems(model: Architecture, length: int) -> Iterator[str]:
    if model.learned_positions and length > model.max_positions:
        yield f"The model has learned {model.max_positions} positions, fewer than {length}."


def _training_problems(model: Architecture, choices: TrainingChoices) -> Iterator[str]:
    yield from _undivided("tensor", choices.tensor, _dense_sizes(model) | {"key-value heads": model.kv_heads})
    yield from _expert_problems(model, choices.expert, "tensor", choices.tensor)
    sharers = choices.tensor * choices.context
    yield from _undivided("tensor*context", sharers, {"heads": model.heads, "tokens of a sequence": choices.sequence})
    yield from _position_problems(model, choices.sequence)
    if choices.pipeline > 1:
        repeats = max(block.repeats for block in model.blocks)
        if repeats < choices.pipeline:
            yield f"pipeline={choices.pipeline} is more than the {repeats} times that the model's layers repeat."
        yield from _undivided("pipeline", choices.pipeline, {"microbatches of a step": choices.accumulation})
    if choices.offload == "all" and not choices.kept:
        yield "remat=full keeps only the layers' inputs, so offload=all is offload=inputs."
    if choices.capacity is not None and not model.experts:
        yield "capacity needs experts, and the model has none."


def _serving_problems(model: Architecture, choices: ServingChoices) -> Iterator[str]:
    yield from _undivided("tp", choices.tp, _dense_sizes(model))
    if model.kv_heads % choices.tp and choices.tp % model.kv_heads:
        yield f"tp={choices.tp} neither divides the {model.kv_heads} key-value heads nor is a multiple of them."
    if model.experts:
        yield from _undivided("expert", choices.expert, {"devices": choices.devices})
        if choices.expert % choices.data and choices.data % choices.expert:
            yield f"One of expert={choices.expert} and data={choices.data} must divide the other."
    yield from _expert_problems(model, choices.expert, "devices/expert", max(choices.devices // choices.expert, 1))
    yield from _position_problems(model, choices.context)
