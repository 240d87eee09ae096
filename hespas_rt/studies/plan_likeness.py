"""How alike two ways to train are, by which the search spreads out at first and closes in at the end."""

import math

from hespas_rt.models import TrainingChoices


def _splits(choices: TrainingChoices) -> tuple[int, ...]:
    """Its parallelism besides FSDP and replicas."""
    return choices.tensor, choices.context, choices.expert, choices.pipeline


def kinds(choices: TrainingChoices) -> tuple[object, ...]:
    """Its policy for memory, how it splits the model, and along which axes."""
    splits = _splits(choices)
    return (choices.remat, choices.offload), splits, frozenset(axis for axis, size in enumerate(splits) if size > 1)


def are_neighbours(first: TrainingChoices, second: TrainingChoices) -> bool:
    """Whether they differ only in their policy, only in their microbatches, or by a factor of two between two axes."""
    ratios = sorted(size / other for size, other in zip(first.mesh.values(), second.mesh.values(), strict=True))
    is_same_policy = (first.remat, first.offload) == (second.remat, second.offload)
    if ratios[0] == 1:
        return is_same_policy or first.microbatch == second.microbatch
    is_like_batch = first.microbatch == second.microbatch or first.accumulation == second.accumulation
    return is_same_policy and is_like_batch and (*ratios[:2], ratios[-1]) == (0.5, 1, 2)


def plainness(choices: TrainingChoices) -> tuple[int, ...]:
    """Least for the most FSDP and the largest microbatch."""
    return math.prod(_splits(choices)), choices.data, choices.accumulation
