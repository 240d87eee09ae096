"""Follows the edges between ids."""

from collections.abc import Iterable, Mapping


def reachable(edges: Mapping[int, Iterable[int]], starts: Iterable[int]) -> list[int]:
    """The starts and all that they lead to, the nearest first."""
    order = list(dict.fromkeys(starts))
    seen = set(order)
    for node in order:
        for neighbour in edges.get(node, ()):
            if neighbour not in seen:
                seen.add(neighbour)
                order.append(neighbour)
    return order
