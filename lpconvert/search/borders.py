"""What a choice of levels costs in conversions between neighbouring groups."""

from collections.abc import Iterable, Mapping, Sequence

from lpconvert.plan import Border, FallbackGroup

Levels = Mapping[int, int]
"""The level of each fallback group, by the group's index. One that is left out is at level 0."""


class Borders:
    def __init__(self, groups: Sequence[FallbackGroup]) -> None:
        self._groups = groups
        self._indices = {group.name: index for index, group in enumerate(groups)}

    def neighbours(self, index: int) -> set[int]:
        names = (name for border in self._groups[index].borders for name in border.sides)
        return {self._indices[name] for name in names if name in self._indices} - {index}

    def step_cost(self, levels: Levels, index: int, level: int) -> float:
        """Of moving one group from where it is in `levels`. It is negative if that is a saving."""
        group, moved = self._groups[index], {**levels, index: level}
        own = group.levels[level].cost - group.levels[levels.get(index, 0)].cost
        return own + self._paid(group.borders, moved) - self._paid(group.borders, levels)

    def _paid(self, borders: Iterable[Border], levels: Levels) -> float:
        return sum(
            x.cost for x in borders if len({self._is_lowered(y, levels) for y in x.sides}) > 1
        )

    def _is_lowered(self, name: str, levels: Levels) -> bool:
        if (index := self._indices.get(name)) is None:
            return False
        return self._groups[index].levels[levels.get(index, 0)].decisions[name].is_lowered
