"""Divides one launch, with all its projections, over a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax_mla._cache.call import CACHE_AXES
from jax_mla._cache.shards import PageShard
from jax_mla._core.axes import Axes
from jax_mla._core.layout import MeshAxes
from jax_mla._core.mesh import sharded_like
from jax_mla._core.operands import Operands, Results, operand
from jax_mla._core.sharding import distribute
from jax_mla._fused.call import ProjectionOperands

Group = tuple[ProjectionOperands, ...]


@functools.cache
def _numbered(count: int) -> Any:
    """The operands of `count` projections side by side. Each name ends in its projection's number."""
    fields = {
        f"{field.name}{i}": operand(field.metadata["dtype"], field.metadata["axes"], default=None)
        for i in range(count)
        for field in dataclasses.fields(ProjectionOperands)
    }
    return type("Launch", (Operands,), fields | {"__annotations__": dict.fromkeys(fields, Any)})


def _axes(group: Group) -> Axes:
    """A cache stays where it is, and takes all rows. Other projections follow their tokens and heads."""
    operands: dict[str, str] = {}
    results: list[str] = []
    for i, own in enumerate(group):
        if own.cache is None:
            axes = Axes.of(own, ["tokens heads dim"], "tokens heads")
        else:
            axes = Axes.of(own, [CACHE_AXES], f"pages{i}", {"pages": f"pages{i}"})
        operands |= {f"{name}{i}": labels for name, labels in axes.operands.items()}
        results += axes.results
    return Axes(operands, tuple(results), stationary=frozenset(f"pages{i}" for i in range(len(group))))


def on_shards(launch: Callable[[Group], Results], group: Group, settings: object) -> Results:
    names = [list(own.arrays()) for own in group]

    def own_part(numbered: Operands, mesh_axes: MeshAxes, i: int) -> ProjectionOperands:
        arrays = {name: getattr(numbered, f"{name}{i}") for name in names[i]}
        if pages := mesh_axes.get(f"pages{i}"):
            arrays["slots"] = PageShard.along(pages).own_slots(arrays["slots"], arrays["cache"])
        return ProjectionOperands(**arrays)

    def on_shard(numbered: Operands, mesh_axes: MeshAxes) -> Results:
        return launch(tuple(own_part(numbered, mesh_axes, i) for i in range(len(names))))

    arrays = {f"{name}{i}": array for i, own in enumerate(group) for name, array in own.arrays().items()}
    results = distribute(on_shard, _axes(group), ("finish", settings))(_numbered(len(group))(**arrays))
    # A cache's type keeps mesh axes of size 1 too.
    return tuple(
        x if own.cache is None else sharded_like(x, own.cache) for x, own in zip(results, group, strict=True)
    )
