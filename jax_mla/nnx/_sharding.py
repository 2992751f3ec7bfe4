"""Flax's sharding annotations on a module's weights, and how a call's arrays lie on the mesh."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

AxisNames = str | tuple[str, ...] | None
WeightAxes = Mapping[str, tuple[str | None, ...]]
"""For a parameter's dotted path, the field of `MeshAxes` that divides each of its axes."""


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """The mesh axes that divide a layer. Names from `nnx.logical_axis_rules` work too."""

    heads: AxisNames = None
    """Tensor parallelism."""
    fsdp: AxisNames = None
    """Divides each matrix along the hidden size or its rank. A call gathers it."""
    pages: AxisNames = None
    """Divides the caches from `init_cache`."""
    sequence: AxisNames = None
    """The Auto axes that divide a training sequence. Explicit ones are read from the input's type."""

    def resolved(self) -> "MeshAxes":
        """With logical names replaced under the current rules."""
        names = dataclasses.astuple(self)
        variables: Any = [nnx.Variable(np.zeros(1), out_sharding=(n,), eager_sharding=False) for n in names]
        return MeshAxes(*(spec.get_value()[0] for spec in nnx.get_partition_spec(variables)))


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))


def annotate(module: nnx.Module, weight_axes: WeightAxes, mesh_axes: MeshAxes) -> None:
    """Gives the parameters their `out_sharding`, and Flax shards them on the current mesh."""
    for path, parameter in nnx.iter_graph(module):
        if isinstance(parameter, nnx.Param):
            fields = weight_axes.get(_dotted(path), (None,) * parameter.ndim)
            names = tuple(field and getattr(mesh_axes, field) for field in fields)
            parameter.set_value(nnx.Param(parameter.get_value(), out_sharding=names).get_value())
            parameter.set_metadata(out_sharding=names)


def place_like(parameter: Any, values: np.ndarray) -> jax.Array:
    """Sends each device its part of a parameter's new values, in the parameter's dtype."""
    old = parameter.get_value()
    values = values.astype(old.dtype)
    # A module from nnx.eval_shape has only shapes, and perhaps annotations.
    sharding = old.sharding if getattr(old, "committed", isinstance(old, jax.ShapeDtypeStruct)) else None
    if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        if (mesh := jax.sharding.get_mesh()).empty:
            return jax.device_put(values)
        spec = nnx.get_partition_spec(parameter).get_value()
        sharding = NamedSharding(mesh, sharding.spec if sharding and not spec else spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda part: values[part])


def _as_tuple(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _explicit_axes(array: jax.Array, axis: int) -> tuple[str, ...]:
    return _as_tuple(jax.typeof(array).sharding.spec[axis])


class Layout(NamedTuple):
    """The mesh axes over which one call is divided. Without any, XLA or the caller's `shard_map` decides."""

    mesh: Any
    batch: tuple[str, ...]
    """Or the tokens of ragged requests."""
    sequence: tuple[str, ...]
    heads: tuple[str, ...]

    @classmethod
    def _from_types(cls, x: jax.Array, by_head: jax.Array) -> "Layout":
        meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in (x, by_head)))
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        sequence = _explicit_axes(x, 1) if x.ndim == 3 else ()
        return cls(mesh, _explicit_axes(x, 0), sequence, _explicit_axes(by_head, 1))

    @classmethod
    def for_serving(cls, x: jax.Array, by_head: jax.Array) -> "Layout":
        """`by_head` is a weight `[rank, heads, dim]`. A step has few tokens, so they move before it does."""
        mesh, batch, _, heads = cls._from_types(x, by_head)
        return cls(mesh, tuple(axis for axis in batch if axis not in heads), (), heads)

    @classmethod
    def for_training(cls, x: jax.Array, by_head: jax.Array, named: MeshAxes) -> "Layout":
        """Here the weights move first. Any Auto axes that have no other use go to the batch."""
        mesh, batch, sequence, heads = cls._from_types(x, by_head)
        sequence += tuple(axis for axis in _as_tuple(named.sequence) if axis in mesh.auto_axes)
        if not (mesh.explicit_axes or sequence):
            return cls(mesh, (), (), ())
        heads += tuple(axis for axis in _as_tuple(named.heads) if axis in mesh.auto_axes)
        layout = cls(mesh, batch, sequence, tuple(axis for axis in heads if axis not in batch + sequence))
        if x.shape[1] % layout.shards(sequence):
            raise ValueError(
                f"x has a length of {x.shape[1]}; expected a multiple of the {layout.shards(sequence)} "
                "shards of the sequence."
            )
        for axis in mesh.auto_axes:
            if axis not in sequence + heads and len(x) % layout.shards((*layout.batch, axis)) == 0:
                layout = layout._replace(batch=(*layout.batch, axis))
        return layout

    def shards(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def spec(self, *fields: str | None) -> P:
        """For an array whose leading axes are divided by these fields."""
        return P(*((field and getattr(self, field)) or None for field in fields))

    def weight_specs(self, module: Any, weight_axes: WeightAxes) -> Any:
        """A tree like `module`. Only the heads stay divided during a call."""

        def of(path: Any, _: Any) -> P:
            fields = weight_axes.get(jax.tree_util.keystr(path[:-1], simple=True, separator="."), ())
            return self.spec(*(field if field == "heads" else None for field in fields))

        return jax.tree.map_with_path(of, module)

    def typed(self, spec: P) -> NamedSharding | None:
        """The part of `spec` that belongs in an array's type. None if the mesh has no Explicit axes."""
        explicit = self.mesh.explicit_axes
        entries = (tuple(axis for axis in _as_tuple(entry) if axis in explicit) or None for entry in spec)
        return NamedSharding(self.mesh, P(*entries)) if explicit else None

    def reshard(self, arrays: Any, specs: Any) -> Any:
        """Along the Explicit axes. `specs` is a prefix of the tree of `arrays`."""
        if not self.mesh.explicit_axes:
            return arrays
        return jax.tree.map(lambda spec, part: jax.sharding.reshard(part, self.typed(spec)), specs, arrays)
