"""Gives an operation `vmap` and sharding, from a description of its axes.

An operation here is a function from a dict of arrays to a tuple of arrays. `distribute` runs one on each
shard. `fold_vmap` goes around a kernel call inside it, and turns a mapped axis into more of the batch.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_mla import _checks as checks
from jax_mla._version import __version__

Operands = dict[str, jax.Array]
Operation = Callable[[Operands], tuple[jax.Array, ...]]

BATCH = "batch"
WHOLE = "_"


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
    """For an operand whose rows are picked by index, the operand that holds the indices."""
    pool_axes: int = 1
    """How many leading axes of a pool an index runs over."""
    hints: frozenset[str] = frozenset()
    """Operands whose values affect only speed."""
    summed: frozenset[str] = frozenset()
    """Labels over whose shards a result adds up, if it lacks them."""

    def mapped(self, is_mapped: Mapping[str, bool]) -> "Axes":
        label = f"mapped{len(self.results[0].split())}"
        operands = {
            name: f"{label} {axes}" if is_mapped.get(name) else axes for name, axes in self.operands.items()
        }
        return dataclasses.replace(
            self, operands=operands, results=tuple(f"{label} {r}" for r in self.results)
        )


def present(**operands: jax.Array | None) -> Operands:
    return {name: array for name, array in operands.items() if array is not None}


def vary_like(array: jax.Array, *others: jax.Array) -> jax.Array:
    """Inside `shard_map`, marks `array` as varying over every mesh axis that any of `others` varies over."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in (array, *others)]
    missing = frozenset().union(*varying) - varying[0]
    return jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def vary_together(operands: Operands) -> Operands:
    return {name: vary_like(array, *operands.values()) for name, array in operands.items()}


def vmap_over(
    function: Callable[[Operands], Any], is_mapped: Mapping[str, bool]
) -> Callable[[Operands], Any]:
    return jax.vmap(function, ({name: 0 if flag else None for name, flag in is_mapped.items()},))


def _mesh_of(operands: Operands) -> Any:
    meshes = (jax.typeof(array).sharding.mesh for array in operands.values())
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def explicit_sharding(array: jax.Array) -> Any:
    """The sharding that is part of the array's type, or None."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def may_be_sharded(operands: Operands) -> bool:
    """False on a single device, and on the shard inside `shard_map`."""
    mesh = _mesh_of(operands)
    return not mesh.manual_axes and (jax.device_count() if mesh.empty else mesh.size) > 1


def refuse_derivatives(operation: Operation, message: str) -> Operation:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    guarded = jax.custom_jvp(operation)
    guarded.defjvp(refuse)
    return guarded


def distribute(operation: Operation, axes: Axes, settings: object) -> Operation:
    """Returns `operation` with rules for sharding and `vmap`. `settings` are its static arguments."""

    @custom_vmap
    def distributed(operands: Operands) -> tuple[jax.Array, ...]:
        return _dispatch_on_mesh(operation, axes, settings, operands)

    # The mapped axis stays apart until inside the shard. Merging it with a sharded batch would gather.
    @distributed.def_vmap
    def _(size: int, in_batched: list[dict[str, bool]], operands: Operands) -> tuple[Any, Any]:
        (is_mapped,) = in_batched
        results = distribute(vmap_over(operation, is_mapped), axes.mapped(is_mapped), settings)(operands)
        return results, (True,) * len(results)

    return distributed


def _dispatch_on_mesh(operation: Operation, axes: Axes, settings: object, operands: Operands) -> Any:
    operands = {name: operands[name] for name in axes.operands if name in operands}
    shardings = {name: jax.typeof(array).sharding for name, array in operands.items()}
    mesh = _mesh_of(operands)
    # custom_partitioning defeats the persistent cache and export, so it is used only where it can matter.
    if not may_be_sharded(operands):
        return operation(operands)
    if not mesh.explicit_axes:
        return _partition_automatically(operation, axes, settings, operands)

    layout = _choose_layout(axes, operands, {name: s.spec for name, s in shardings.items()}, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.auto_axes:
            on_shards = jax.shard_map(
                lambda operands: layout.add_up(operation(operands)),
                in_specs=(layout.operands,),
                out_specs=layout.results,
                check_vma=False,
            )
            return on_shards(jax.sharding.reshard(operands, layout.operands))
        return jax.sharding.auto_axes(
            lambda operands: _partition_automatically(operation, axes, settings, operands),
            out_sharding=layout.results,
        )(operands)


class _Layout(NamedTuple):
    operands: dict[str, PartitionSpec]
    results: tuple[PartitionSpec, ...]
    sums: tuple[tuple[str, ...], ...]
    """For each result, the mesh axes along which shards hold only a term of it."""

    def add_up(self, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(
            jax.lax.psum(x.astype(jnp.promote_types(x.dtype, jnp.float32)), over).astype(x.dtype)
            if over
            else x
            for x, over in zip(results, self.sums, strict=True)
        )


def _choose_layout(
    axes: Axes, operands: Mapping[str, Any], specs: Mapping[str, PartitionSpec], mesh: Any
) -> _Layout:
    """Gives each label the mesh axes of the first operand that shards it, as far as they divide its sizes."""
    labels = {name: axes.operands[name].split() for name in axes.operands if name in operands}
    sizes = [pair for name in labels for pair in zip(labels[name], operands[name].shape, strict=True)]
    chosen: dict[str, tuple[str, ...]] = {}
    for name in labels:
        for label, entry in zip(labels[name], specs[name], strict=False):
            if label == WHOLE or label in chosen or entry is None:
                continue
            shards = 1
            for mesh_axis in entry if isinstance(entry, tuple) else (entry,):
                shards *= mesh.shape[mesh_axis]
                taken = any(mesh_axis in used for used in chosen.values())
                if taken or any(size % shards for other, size in sizes if other == label):
                    break
                chosen[label] = (*chosen.get(label, ()), mesh_axis)

    def spec(array_axes: str) -> PartitionSpec:
        return PartitionSpec(*(chosen.get(label) for label in array_axes.split()))

    def sum_axes(array_axes: str) -> tuple[str, ...]:
        lacking = sorted(axes.summed - set(array_axes.split()))
        return tuple(mesh_axis for label in lacking for mesh_axis in chosen.get(label, ()))

    return _Layout(
        {name: spec(axes.operands[name]) for name in labels},
        tuple(map(spec, axes.results)),
        tuple(map(sum_axes, axes.results)),
    )


def _sharding_rule(axes: Axes, operands: Operands, results: tuple[Any, ...]) -> tuple[str, dict[str, int]]:
    """The rule by which shardings propagate, and the sizes of the factors that it cannot infer."""
    described = [(axes.operands[name], array) for name, array in operands.items()]
    described += zip(axes.results, results, strict=True)
    sized = [list(zip(labels.split(), array.shape, strict=True)) for labels, array in described]
    block_sizes = {}

    def factor(array: int, position: int, label: str, size: int) -> str:
        if label == WHOLE or size == 0:
            return f"whole{array}_{position}"
        blocks = min(n for pairs in sized for other, n in pairs if other == label and n)
        if size == blocks:
            return label
        block_sizes[f"{label}_{size}"] = size // blocks
        return f"({label} {label}_{size})"

    terms = [" ".join(factor(i, j, *pair) for j, pair in enumerate(pairs)) for i, pairs in enumerate(sized)]
    return f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}", block_sizes


def _partition_automatically(operation: Operation, axes: Axes, settings: object, operands: Operands) -> Any:
    names = tuple(operands)

    def by_position(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return operation(dict(zip(names, arrays, strict=True)))

    def partition(mesh: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        if mesh.empty:
            return mesh, by_position, tuple(r.sharding for r in results), tuple(a.sharding for a in arguments)
        shapes = dict(zip(names, arguments, strict=True))
        layout = _choose_layout(axes, shapes, {n: a.sharding.spec for n, a in shapes.items()}, mesh)

        def on_shard(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
            with jax.sharding.use_abstract_mesh(manual):
                return layout.add_up(by_position(*arrays))

        out_shardings = tuple(NamedSharding(mesh, spec) for spec in layout.results)
        return (
            mesh,
            on_shard,
            out_shardings,
            tuple(NamedSharding(mesh, layout.operands[name]) for name in names),
        )

    partitioned = custom_partitioning(by_position)
    results = jax.eval_shape(by_position, *operands.values())
    rule, factor_sizes = _sharding_rule(axes, operands, results)
    partitioned.def_partition(partition, sharding_rule=rule, **factor_sizes)
    # The body is invisible to the persistent cache, which could otherwise confuse two sets of settings.
    with set_xla_metadata(jax_mla=f"{__version__} {settings}"):
        return partitioned(*operands.values())


def fold_vmap(kernel: Operation, axes: Axes) -> Operation:
    """Returns `kernel`, all of whose results lead with the batch, with a `vmap` rule."""

    @custom_vmap
    def folded(operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(vary_like(result, *operands.values()) for result in kernel(operands))

    @folded.def_vmap
    def _(size: int, in_batched: list[dict[str, bool]], operands: Operands) -> tuple[Any, Any]:
        mapped = {name for name, flag in in_batched[0].items() if flag}
        batched = {name for name in operands if axes.operands[name].split()[:1] == [BATCH]}
        operands = dict(operands)

        def map_by_broadcast(name: str) -> None:
            if name not in mapped:
                operands[name] = jnp.broadcast_to(operands[name], (size, *operands[name].shape))
                mapped.add(name)

        for name in sorted(mapped & axes.hints):
            hint = operands[name]
            operands[name] = hint[0] if size else jnp.zeros(hint.shape[1:], hint.dtype)
            mapped.remove(name)
        for pool in sorted(mapped & axes.pools.keys()):
            map_by_broadcast(axes.pools[pool])
            operands[pool], operands[axes.pools[pool]] = _join_pools(
                operands[pool], operands[axes.pools[pool]], axes.pool_axes
            )
            mapped.remove(pool)

        if mapped - batched:
            # Something that the whole batch shares is mapped, so each member needs its own launch.
            results = jax.lax.map(lambda member: folded(operands | member), {n: operands[n] for n in mapped})
        else:
            for name in sorted(batched):  # The persistent cache needs the same program every time.
                map_by_broadcast(name)
                batch = operands[name].shape[1]
                operands[name] = jax.lax.collapse(operands[name], 0, 2)
            results = tuple(result.reshape(size, batch, *result.shape[1:]) for result in folded(operands))
        return results, (True,) * len(results)

    return folded


def _join_pools(pools: jax.Array, indices: jax.Array, pool_axes: int) -> tuple[jax.Array, jax.Array]:
    """Lays mapped pools end to end. An index outside its own pool stays outside all of them."""
    rows = math.prod(pools.shape[1 : 1 + pool_axes])
    checks.expect_at_most("The number of rows in all mapped caches", len(pools) * rows, checks.INT32_MAX)
    first_row = jax.lax.broadcasted_iota(indices.dtype, indices.shape, 0) * rows
    return jax.lax.collapse(pools, 0, 2), jnp.where(
        (indices >= 0) & (indices < rows), indices + first_row, -1
    )
