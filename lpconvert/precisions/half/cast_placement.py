"""Choose a side for the nodes that have no numeric effect, given the sides of all the others.

Such a node may be lowered in two cases, in neither of which a value is rounded that would not
have been rounded anyway: all its inputs are 16-bit already, or all its readers are.
"""

from collections.abc import Callable, Collection, Iterable

from lpconvert.precisions.half.cast_count import INTERFACE, CastCount, CastGraph


def settle(graph: CastGraph, lowered: Collection[str], free: Collection[str]) -> CastCount:
    """Lower those of `free` that may be lowered, except where fp32 needs fewer Casts."""
    fixed = {*lowered, INTERFACE}

    def has_computed_inputs(node: str) -> bool:
        return bool(graph.reads[node]) and all(x in graph.writer for x in graph.reads[node])

    def has_free_outputs(node: str) -> bool:
        is_pinned = any(value in graph.pinned for value in graph.writes[node])
        return bool(graph.writes[node]) and not is_pinned and node not in graph.deciders

    after = _closed(filter(has_computed_inputs, free), fixed, graph.feeders, graph.fed_by)
    before = _closed(filter(has_free_outputs, free), fixed, graph.fed_by, graph.feeders)
    candidates = {node: None for node in free if node in after or node in before}
    attached = {
        node: None
        for group in graph.groups(candidates)
        if any(other in fixed for node in group for other in graph.neighbours(node))
        for node in group
    }
    count = CastCount(graph, [*fixed, *attached])
    for other_side in (before, after):
        for group in graph.groups({node: None for node in attached if node not in other_side}):
            count.raise_if_cheaper(group)
    return count


def _closed(
    candidates: Iterable[str],
    fixed: Collection[str],
    needs: Callable[[str], Iterable[str]],
    needed_by: Callable[[str], Iterable[str]],
) -> set[str]:
    """The largest subset in which every node needs only fixed nodes and others of the subset."""
    kept = set(candidates)
    failing = [node for node in kept if any(x not in kept and x not in fixed for x in needs(node))]
    while failing:
        node = failing.pop()
        if node in kept:
            kept.remove(node)
            failing.extend(needed_by(node))
    return kept
