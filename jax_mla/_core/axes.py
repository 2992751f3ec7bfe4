"""Says along which axes an operation can be divided. Sharding and `vmap` both follow from that."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jax_mla._core.operands import Operands

BATCH = "batch"
WHOLE = "_"


class Trade(NamedTuple):
    """Lets shards exchange their part of one label for a part of another, by an all-to-all."""

    given: str
    taken: str
    result_bytes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Axes:
    """Labels the axes of an operation's arrays, separated by spaces.

    The operation is independent along each label, and so can be sharded along it. `_` marks an axis that
    every shard needs whole. `batch`, where it occurs, comes first. Axes with one label may differ in size,
    as heads and kv heads do, and then correspond in equal blocks. The first operand leads: where operands
    are sharded in different ways, its way wins.
    """

    operands: Mapping[str, str]
    results: tuple[str, ...]
    pools: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """A pool is an operand whose rows are picked by index. For each, the operand that holds the indices."""
    pool_axes: int = 1
    """How many leading axes of a pool an index runs over."""
    hints: frozenset[str] = frozenset()
    """Operands whose values affect only speed."""
    summed: frozenset[str] = frozenset()
    """Labels over whose shards a result adds up, if it lacks them."""
    stationary: frozenset[str] = frozenset()
    """Labels of operands that are too large to move. Their sharding wins, and they may share mesh axes."""
    gathered: frozenset[str] = frozenset()
    """Labels that every shard needs whole, but whose sharding passes from the operands to the results."""
    trade: Trade | None = None

    @classmethod
    def of(
        cls,
        operands: Operands,
        results: Collection[str],
        labels: str,
        renamed: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "Axes":
        """Labels the declared axes. One that is not in `labels`, after any renaming, is needed whole."""

        def labelled(axes: str) -> str:
            names = [(renamed or {}).get(axis, axis) for axis in axes.split()]
            return " ".join(name if name in labels.split() else WHOLE for name in names)

        declared = {name: labelled(axes) for name, axes in operands.declared_axes().items()}
        return cls(declared, tuple(map(labelled, results)), **options)

    def mapped(self, names: Collection[str], size: int) -> "Axes":
        """With one more leading axis on the results, and on the operands in `names`."""
        label = f"mapped{len(self.results[0].split())}"
        return dataclasses.replace(
            self,
            operands={name: f"{label} {x}" if name in names else x for name, x in self.operands.items()},
            results=tuple(f"{label} {result}" for result in self.results),
            trade=self.trade
            and self.trade._replace(result_bytes=tuple(size * n for n in self.trade.result_bytes)),
        )
