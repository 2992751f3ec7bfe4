"""Flax's sharding annotations on a module's weights, and how a call's arrays lie on the mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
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


def _as_tuple(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _along(spec: P, axes: tuple[str, ...]) -> P:
    """The part of `spec` that names these mesh axes."""
    return P(*(tuple(axis for axis in _as_tuple(entry) if axis in axes) or None for entry in spec))


def _sharded(value: jax.Array, spec: P) -> jax.Array:
    """Unlike Flax's eager sharding, this takes a mesh with both Auto and Explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if unknown := [axis for entry in spec for axis in _as_tuple(entry) if axis not in mesh.axis_names]:
        raise ValueError(
            f"mesh_axes names {unknown[0]!r}, but the current mesh has the axes {mesh.axis_names}. "
            "Build the layer under jax.set_mesh."
        )
    if not isinstance(value, jax.core.Tracer):
        return jax.device_put(value, spec)
    if mesh.explicit_axes:
        value = jax.sharding.reshard(value, _along(spec, mesh.explicit_axes))
    return jax.lax.with_sharding_constraint(value, _along(spec, mesh.auto_axes)) if mesh.auto_axes else value


def annotate(module: nnx.Module, weight_axes: WeightAxes, mesh_axes: MeshAxes) -> None:
    """Gives the parameters their `out_sharding`, and shards them on the current mesh."""
    for path, parameter in nnx.iter_graph(module):
        if isinstance(parameter, nnx.Param):
            fields = weight_axes.get(".".join(map(str, path)), (None,) * parameter.ndim)
            parameter.set_metadata(
                out_sharding=tuple(field and getattr(mesh_axes, field) for field in fields)
            )
            if nnx.using_eager_sharding():
                spec = nnx.get_partition_spec(parameter).get_value()
                parameter.set_value(_sharded(parameter.get_value(), spec))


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


def _explicit_axes(array: jax.Array, axis: int) -> tuple[str, ...]:
    return _as_tuple(jax.typeof(array).sharding.spec[axis])


def _mesh_of(*trees: Any) -> Any:
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees)))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def jit_on_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` with a static last argument. Arrays on Explicit axes bring their mesh, if none is set."""

    @functools.wraps(function)
    def on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(_mesh_of(arguments[:-1])):
            return function(*arguments)

    return jax.jit(on_mesh, static_argnums=function.__code__.co_argcount - 1)


class Layout(NamedTuple):
    """The mesh axes over which one call is divided. Without any, XLA or the caller's `shard_map` decides."""

    mesh: Any
    batch: tuple[str, ...]
    """Or the tokens of ragged requests."""
    sequence: tuple[str, ...]
    heads: tuple[str, ...]

    @classmethod
    def _from_types(cls, x: jax.Array, by_head: jax.Array) -> "Layout":
        sequence = _explicit_axes(x, 1) if x.ndim == 3 else ()
        return cls(_mesh_of(x, by_head), _explicit_axes(x, 0), sequence, _explicit_axes(by_head, 1))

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
        return NamedSharding(self.mesh, _along(spec, explicit)) if explicit else None

    def reshard(self, arrays: Any, specs: Any) -> Any:
        """Along the Explicit axes. `specs` is a prefix of the tree of `arrays`."""
        if not self.mesh.explicit_axes:
            return arrays
        return jax.tree.map(lambda spec, part: jax.sharding.reshard(part, self.typed(spec)), specs, arrays)
