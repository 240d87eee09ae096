from dataclasses import replace

import pytest

from hespas_rt.models import TrainingChoices
from hespas_rt.studies.plan_likeness import are_neighbours, plainness

BEST = TrainingChoices(sequence=8192, fsdp=32, tensor=2, microbatch=2, accumulation=2)


@pytest.mark.parametrize(
    ("changes", "is_neighbour"),
    [
        ({"remat": "qkv", "offload": "all"}, True),
        ({"microbatch": 4, "accumulation": 1}, True),
        ({"tensor": 1, "context": 2}, True),
        ({"tensor": 1, "fsdp": 64, "microbatch": 1}, True),
        ({"tensor": 1, "context": 2, "remat": "qkv"}, False),
        ({"microbatch": 4, "accumulation": 1, "remat": "qkv"}, False),
        ({"fsdp": 8, "data": 4}, False),
        ({"fsdp": 16, "data": 2, "tensor": 1, "context": 2}, False),
    ],
)
def test_a_neighbour_is_one_move_away(changes, is_neighbour):
    other = replace(BEST, **changes)
    assert are_neighbours(BEST, other) == are_neighbours(other, BEST) == is_neighbour


def test_a_little_of_two_splits_is_plainer_than_much_of_one():
    assert plainness(replace(BEST, context=2, fsdp=16)) < plainness(replace(BEST, tensor=16, fsdp=4))
