"""Chooses how a mesh divides an operation's arrays, given how they arrive."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from jax_mla._core.axes import WHOLE, Axes

MeshAxes = Mapping[str, tuple[str, ...]]
"""For each label that is sharded, the mesh axes that divide it."""


def _as_tuple(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: Axes
    mesh_axes: MeshAxes

    def spec(self, labels: str) -> PartitionSpec:
        return PartitionSpec(*(self.mesh_axes.get(label) for label in labels.split()))

    def operand_specs(self, names: Any) -> dict[str, PartitionSpec]:
        return {name: self.spec(self.axes.operands[name]) for name in names}

    def result_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.spec, self.axes.results))

    def sum_axes(self, labels: str) -> tuple[str, ...]:
        """The mesh axes along which shards hold only a term of a result."""
        lacking = sorted(self.axes.summed - set(labels.split()))
        return tuple(mesh_axis for label in lacking for mesh_axis in self.mesh_axes.get(label, ()))


@dataclasses.dataclass(frozen=True)
class Arrival:
    """The operands' shapes, and how they are sharded before the operation."""

    axes: Axes
    shapes: Mapping[str, Any]
    specs: Mapping[str, PartitionSpec]
    mesh: Any

    def layout(self) -> Layout:
        """Where the operation runs: as the operands arrive, or after a trade that moves no more bytes."""
        plain = self._following_operands(self.specs)
        traded = list(self._trades(plain))
        return min([*traded, plain], key=self._bytes_received) if traded else plain

    def result_specs(self) -> tuple[PartitionSpec, ...]:
        """Where the results go afterwards: back to where the operands came from."""
        layout = self._following_operands(self.specs)
        if self.axes.stationary & layout.mesh_axes.keys():
            # Queries that travel to a stationary operand get their results back.
            movable = {n: s for n, s in self.specs.items() if not self._is_stationary(self.axes.operands[n])}
            home = self._following_operands(movable)
            return tuple((layout if self._is_stationary(r) else home).spec(r) for r in self.axes.results)
        return tuple(self._regathered(layout, labels) for labels in self.axes.results)

    def _is_stationary(self, labels: str) -> bool:
        return not self.axes.stationary.isdisjoint(labels.split())

    def _labelled(self, of_each_axis: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [
            pair
            for name, labels in self.axes.operands.items()
            for pair in zip(labels.split(), of_each_axis.get(name, ()), strict=False)
        ]

    def _shards(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def _divides(self, label: str, mesh_axes: tuple[str, ...]) -> bool:
        sizes = self._labelled({name: array.shape for name, array in self.shapes.items()})
        return all(size % self._shards(mesh_axes) == 0 for other, size in sizes if other == label)

    def _following_operands(self, specs: Mapping[str, PartitionSpec]) -> Layout:
        """Gives each label the mesh axes of the first operand that shards it, as far as they divide it."""
        stationary = self.axes.stationary
        chosen: dict[str, tuple[str, ...]] = {}
        for label, entry in sorted(self._labelled(specs), key=lambda pair: pair[0] not in stationary):
            if label == WHOLE or label in self.axes.gathered or label in chosen:
                continue
            for mesh_axis in _as_tuple(entry):
                extended = (*chosen.get(label, ()), mesh_axis)
                is_taken = label not in stationary and any(mesh_axis in used for used in chosen.values())
                if is_taken or not self._divides(label, extended):
                    break
                if self.mesh.shape[mesh_axis] > 1 or label not in stationary:
                    chosen[label] = extended
        return Layout(self.axes, chosen)

    def _regathered(self, layout: Layout, labels: str) -> PartitionSpec:
        """A result's spec, with its gathered labels divided again as they were in the operands."""
        mesh_axes = {label: x for label, x in layout.mesh_axes.items() if label in labels.split()}
        for label, entry in self._labelled(self.specs):
            is_free = all(set(used).isdisjoint(_as_tuple(entry)) for used in mesh_axes.values())
            if entry is not None and label in self.axes.gathered and label not in mesh_axes and is_free:
                mesh_axes[label] = _as_tuple(entry)
        return Layout(self.axes, mesh_axes).spec(labels)

    def _trades(self, plain: Layout) -> Iterator[Layout]:
        """Moves the last mesh axes of one label to the other, from all of them down to one."""
        if self.axes.trade is None:
            return
        given, taken, _ = self.axes.trade
        offered = plain.mesh_axes.get(given, ())
        for kept in range(len(offered)):
            traded = {given: offered[:kept], taken: (*plain.mesh_axes.get(taken, ()), *offered[kept:])}
            if self._shards(offered[kept:]) > 1 and self._divides(taken, traded[taken]):
                yield Layout(self.axes, {label: x for label, x in {**plain.mesh_axes, **traded}.items() if x})

    def _bytes_received(self, layout: Layout) -> float:
        """By each device, to bring the operands into `layout` and the results back."""
        assert self.axes.trade is not None
        total = 0.0
        for name, spec in layout.operand_specs(self.shapes).items():
            array = self.shapes[name]
            total += (
                math.prod(array.shape) * array.dtype.itemsize * self._share_missing(self.specs[name], spec)
            )
        for labels, size, home in zip(
            self.axes.results, self.axes.trade.result_bytes, self.result_specs(), strict=True
        ):
            spec = layout.spec(labels)
            total += size * self._share_missing(spec, home)
            if self._shards(layout.sum_axes(labels)) > 1:
                total += 2 * size * self._share_held(spec)  # Sums are in f32.
        return total

    def _share_held(self, spec: PartitionSpec) -> float:
        return 1 / self._shards(tuple(axis for entry in spec for axis in _as_tuple(entry)))

    def _share_missing(self, held: PartitionSpec, wanted: PartitionSpec) -> float:
        """The part of an array that a device wants and does not hold."""
        kept = {(i, axis) for i, entry in enumerate(wanted) for axis in _as_tuple(entry)}
        undone = tuple(
            axis for i, entry in enumerate(held) for axis in _as_tuple(entry) if (i, axis) not in kept
        )
        return self._share_held(wanted) * (1 - 1 / self._shards(undone))
