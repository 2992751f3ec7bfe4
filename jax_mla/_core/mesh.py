"""Keeps the types of arrays right on meshes: their Explicit sharding, and how they vary in `shard_map`."""

from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

_Tree = TypeVar("_Tree")


def vary_like(array: jax.Array, *others: Any) -> jax.Array:
    """Inside `shard_map`, marks `array` as varying over every mesh axis that any of `others` varies over."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in (array, *jax.tree.leaves(others))]
    missing = frozenset().union(*varying) - varying[0]
    return jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def vary_together(arrays: _Tree) -> _Tree:
    return jax.tree.map(lambda array: vary_like(array, arrays), arrays)


def mesh_of(arrays: Any) -> Any:
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def may_be_sharded(arrays: Any) -> bool:
    """False on a single device, and on the shard inside `shard_map`. Explicit axes of any size count."""
    mesh = mesh_of(arrays)
    # custom_partitioning does not work inside shard_map, which leaves any Auto axes to XLA.
    return bool(mesh.explicit_axes) or (
        not mesh.manual_axes and (jax.device_count() if mesh.empty else mesh.size) > 1
    )


def explicit_sharding(array: jax.Array) -> Any:
    """The sharding that is part of the array's type, or None."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def sharded_like(array: jax.Array, other: jax.Array) -> jax.Array:
    sharding = explicit_sharding(other)
    return jax.sharding.reshard(array, sharding) if sharding else array


def replicated(array: jax.Array) -> jax.Array:
    sharding = explicit_sharding(array)
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec())) if sharding else array


def gather_sharding(indices: jax.Array, source: jax.Array) -> Any:
    """What Explicit axes need to be told of a gather's result: it follows the indices."""
    of_source = explicit_sharding(source)
    return explicit_sharding(indices) or (of_source and of_source.update(spec=PartitionSpec()))
