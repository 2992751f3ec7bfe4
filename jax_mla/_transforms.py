"""Gives an operation `vmap` and sharding, from a description of its axes.

An operation here is a function from a dict of arrays to a tuple of arrays. `distribute` runs one on each
shard. `fold_vmap` goes around a kernel call inside it, and turns a mapped axis into more of the batch.
"""

import dataclasses
import functools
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
MeshAxes = Mapping[str, tuple[str, ...]]
"""For each label that is sharded, the mesh axes that divide it."""
ShardOperation = Callable[[Operands, MeshAxes], tuple[jax.Array, ...]]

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
    anchored: frozenset[str] = frozenset()
    """Labels of operands that are too large to move. Their sharding wins, and they may share mesh axes."""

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


def vmap_over(function: Callable[..., Any], is_mapped: Mapping[str, bool]) -> Callable[..., Any]:
    """Maps a function's operands. Any further arguments are static."""
    in_axes = ({name: 0 if flag else None for name, flag in is_mapped.items()},)
    return lambda operands, *static: jax.vmap(lambda x: function(x, *static), in_axes)(operands)


def _mesh_of(operands: Operands) -> Any:
    meshes = (jax.typeof(array).sharding.mesh for array in operands.values())
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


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


def may_be_sharded(operands: Operands) -> bool:
    """False on a single device, and on the shard inside `shard_map`. Explicit axes of any size count."""
    mesh = _mesh_of(operands)
    # custom_partitioning does not work inside shard_map, which leaves any Auto axes to XLA.
    return bool(mesh.explicit_axes) or (
        not mesh.manual_axes and (jax.device_count() if mesh.empty else mesh.size) > 1
    )


def refuse_derivatives(operation: Operation, message: str) -> Operation:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    guarded = jax.custom_jvp(operation)
    guarded.defjvp(refuse)
    return guarded


def distribute(operation: ShardOperation, axes: Axes, settings: object) -> Operation:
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


def _dispatch_on_mesh(operation: ShardOperation, axes: Axes, settings: object, operands: Operands) -> Any:
    operands = {name: operands[name] for name in axes.operands if name in operands}
    shardings = {name: jax.typeof(array).sharding for name, array in operands.items()}
    mesh = _mesh_of(operands)
    # custom_partitioning defeats the persistent cache and export, so it is used only where it can matter.
    if not may_be_sharded(operands):
        return operation(operands, {})
    if not mesh.explicit_axes:
        return _partition_automatically(operation, axes, settings, operands)

    specs = {name: sharding.spec for name, sharding in shardings.items()}
    layout = _choose_layout(axes, operands, specs, mesh)
    # Queries that travel to an anchored operand get their results back.
    free = {
        name: spec for name, spec in specs.items() if not axes.anchored & set(axes.operands[name].split())
    }
    moved = _choose_layout(axes, operands, dict.fromkeys(specs, PartitionSpec()) | free, mesh).results
    result_specs = (
        tuple(
            own if axes.anchored & set(labels.split()) else home
            for labels, own, home in zip(axes.results, layout.results, moved, strict=True)
        )
        if axes.anchored & layout.mesh_axes.keys()
        else layout.results
    )
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.auto_axes and not mesh.manual_axes:
            return jax.sharding.auto_axes(
                lambda operands: _partition_automatically(operation, axes, settings, operands),
                out_sharding=result_specs,
            )(operands)
        on_shards = jax.shard_map(
            functools.partial(layout.run, operation),
            in_specs=(layout.operands,),
            out_specs=layout.results,
            axis_names=set(mesh.explicit_axes if mesh.manual_axes else ()),
            check_vma=False,
        )
        results = jax.sharding.reshard(
            on_shards(jax.sharding.reshard(operands, layout.operands)), result_specs
        )
        return tuple(vary_like(result, *operands.values()) for result in results)


class _Layout(NamedTuple):
    mesh_axes: MeshAxes
    operands: dict[str, PartitionSpec]
    results: tuple[PartitionSpec, ...]
    sums: tuple[tuple[str, ...], ...]
    """For each result, the mesh axes along which shards hold only a term of it."""

    def run(self, operation: ShardOperation, operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(
            jax.lax.psum(x.astype(jnp.promote_types(x.dtype, jnp.float32)), over).astype(x.dtype)
            if over
            else x
            for x, over in zip(operation(operands, self.mesh_axes), self.sums, strict=True)
        )


def _choose_layout(
    axes: Axes, operands: Mapping[str, Any], specs: Mapping[str, PartitionSpec], mesh: Any
) -> _Layout:
    """Gives each label the mesh axes of the first operand that shards it, as far as they divide its sizes."""
    labels = {name: axes.operands[name].split() for name in axes.operands if name in operands}
    sizes = [pair for name in labels for pair in zip(labels[name], operands[name].shape, strict=True)]
    chosen: dict[str, tuple[str, ...]] = {}
    entries = [pair for name in labels for pair in zip(labels[name], specs[name], strict=False)]
    for label, entry in sorted(entries, key=lambda pair: pair[0] not in axes.anchored):
        if label == WHOLE or label in chosen or entry is None:
            continue
        shards = 1
        for mesh_axis in entry if isinstance(entry, tuple) else (entry,):
            shards *= mesh.shape[mesh_axis]
            taken = label not in axes.anchored and any(mesh_axis in used for used in chosen.values())
            if taken or any(size % shards for other, size in sizes if other == label):
                break
            if mesh.shape[mesh_axis] > 1 or label not in axes.anchored:
                chosen[label] = (*chosen.get(label, ()), mesh_axis)

    def spec(array_axes: str) -> PartitionSpec:
        return PartitionSpec(*(chosen.get(label) for label in array_axes.split()))

    def sum_axes(array_axes: str) -> tuple[str, ...]:
        lacking = sorted(axes.summed - set(array_axes.split()))
        return tuple(mesh_axis for label in lacking for mesh_axis in chosen.get(label, ()))

    return _Layout(
        chosen,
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


def _partition_automatically(
    operation: ShardOperation, axes: Axes, settings: object, operands: Operands
) -> Any:
    names = tuple(operands)

    @jax.jit  # custom_partitioning refuses a function that holds constants itself.
    def by_position(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return operation(dict(zip(names, arrays, strict=True)), {})

    def partition(mesh: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        if mesh.empty:
            return mesh, by_position, tuple(r.sharding for r in results), tuple(a.sharding for a in arguments)
        shapes = dict(zip(names, arguments, strict=True))
        layout = _choose_layout(axes, shapes, {n: a.sharding.spec for n, a in shapes.items()}, mesh)

        def on_shard(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
            with jax.sharding.use_abstract_mesh(manual):
                return layout.run(operation, dict(zip(names, arrays, strict=True)))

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
    """Returns `kernel` with a `vmap` rule. A result leads with the batch, or is the only pool's gradient."""
    has_pool_result = any(result.split()[0] != BATCH for result in axes.results)

    @custom_vmap
    def folded(operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(vary_like(result, *operands.values()) for result in kernel(operands))

    @folded.def_vmap
    def _(size: int, in_batched: list[dict[str, bool]], given: Operands) -> tuple[Any, Any]:
        operands = dict(given)
        mapped = {name for name, flag in in_batched[0].items() if flag}
        batched = {name for name in operands if axes.operands[name].split()[:1] == [BATCH]}

        def map_by_broadcast(name: str) -> None:
            if name not in mapped:
                operands[name] = jnp.broadcast_to(operands[name], (size, *operands[name].shape))
                mapped.add(name)

        for name in sorted(mapped & axes.hints):
            hint = operands[name]
            operands[name] = hint[0] if size else jnp.zeros(hint.shape[1:], hint.dtype)
            mapped.remove(name)
        if has_pool_result and batched:  # Ragged results lack a batch axis only because all operands do.
            for pool in axes.pools:
                map_by_broadcast(pool)
        for index in dict.fromkeys(axes.pools.values()):
            pools = [pool for pool, own in axes.pools.items() if own == index and pool in operands]
            if mapped.isdisjoint(pools):
                continue
            for name in (index, *pools):
                map_by_broadcast(name)
            operands[index] = _index_joined_pools(operands[pools[0]], operands[index], axes.pool_axes)
            for pool in pools:
                operands[pool] = jax.lax.collapse(operands[pool], 0, 2)
                mapped.remove(pool)

        if mapped - batched:
            # Something that the whole batch shares is mapped, so each member needs its own launch.
            results = jax.lax.map(lambda member: folded(operands | member), {n: operands[n] for n in mapped})
        else:
            member = {n: jax.ShapeDtypeStruct(x.shape[in_batched[0][n] :], x.dtype) for n, x in given.items()}
            for name in sorted(batched):  # The persistent cache needs the same program every time.
                map_by_broadcast(name)
                operands[name] = jax.lax.collapse(operands[name], 0, 2)
            leading = [
                len(member[min(batched) if r.split()[0] == BATCH else min(axes.pools)]) for r in axes.results
            ]
            results = tuple(
                result.reshape(size, rows, *result.shape[1:])
                for result, rows in zip(folded(operands), leading, strict=True)
            )
        return results, (True,) * len(results)

    return folded


def _index_joined_pools(pools: jax.Array, indices: jax.Array, pool_axes: int) -> jax.Array:
    """For mapped pools laid end to end. An index outside its own pool stays outside all of them."""
    rows = math.prod(pools.shape[1 : 1 + pool_axes])
    checks.expect_at_most("The number of rows in all mapped caches", len(pools) * rows, checks.INT32_MAX)
    first_row = jax.lax.broadcasted_iota(indices.dtype, indices.shape, 0) * rows
    return jnp.where((indices >= 0) & (indices < rows), indices + first_row, -1)
