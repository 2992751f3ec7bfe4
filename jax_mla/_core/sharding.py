"""Runs an operation on each shard of its operands, on Auto axes, Explicit axes or none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, NamedSharding

from jax_mla._core.axes import WHOLE, Axes
from jax_mla._core.layout import Arrival, Layout, MeshAxes
from jax_mla._core.mesh import may_be_sharded, mesh_of, vary_like
from jax_mla._core.operands import OperandsT, Operation, Results
from jax_mla._core.softmax import accumulator_dtype
from jax_mla._core.vmap import mapped_names, vmap_over
from jax_mla._version import __version__

ShardOperation = Callable[[OperandsT, MeshAxes], Results]
_ByName = Callable[[dict[str, jax.Array], MeshAxes], Results]


def distribute(operation: ShardOperation[OperandsT], axes: Axes, settings: object) -> Operation[OperandsT]:
    """Returns `operation` with rules for sharding and `vmap`. `settings` are its static arguments."""

    @custom_vmap
    def distributed(operands: OperandsT) -> Results:
        # custom_partitioning defeats the persistent cache and export, so it is used only where it can matter.
        if not may_be_sharded(operands):
            return operation(operands, {})
        kind = type(operands)
        by_name: _ByName = lambda arrays, mesh_axes: operation(kind(**arrays), mesh_axes)
        partition = _on_explicit_axes if mesh_of(operands).explicit_axes else _on_auto_axes
        return partition(by_name, axes, settings, operands.arrays())

    # The mapped axis stays apart until inside the shard. Merging it with a sharded batch would gather.
    @distributed.def_vmap
    def _(size: int, in_batched: list[OperandsT], operands: OperandsT) -> tuple[Any, Any]:
        mapped = mapped_names(in_batched[0])
        results = distribute(vmap_over(operation, mapped), axes.mapped(mapped, size), settings)(operands)
        return results, (True,) * len(results)

    return distributed


def _run_shard(operation: _ByName, layout: Layout, arrays: dict[str, jax.Array]) -> Results:
    def summed(term: jax.Array, labels: str) -> jax.Array:
        over = layout.sum_axes(labels)
        return jax.lax.psum(term.astype(accumulator_dtype(term)), over).astype(term.dtype) if over else term

    return tuple(map(summed, operation(arrays, layout.mesh_axes), layout.axes.results))


def _on_explicit_axes(
    operation: _ByName, axes: Axes, settings: object, arrays: dict[str, jax.Array]
) -> Results:
    mesh = mesh_of(arrays)
    arrival = Arrival(axes, arrays, {name: jax.typeof(x).sharding.spec for name, x in arrays.items()}, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.auto_axes and not mesh.manual_axes:
            partitioned = functools.partial(_on_auto_axes, operation, axes, settings)
            return jax.sharding.auto_axes(partitioned, out_sharding=arrival.result_specs())(arrays)
        layout = arrival.layout()
        specs = layout.operand_specs(arrays)
        on_shards = jax.shard_map(
            functools.partial(_run_shard, operation, layout),
            in_specs=(specs,),
            out_specs=layout.result_specs(),
            axis_names=set(mesh.explicit_axes if mesh.manual_axes else ()),
            check_vma=False,
        )
        results = jax.sharding.reshard(on_shards(jax.sharding.reshard(arrays, specs)), arrival.result_specs())
        return tuple(vary_like(result, arrays) for result in results)


def _on_auto_axes(operation: _ByName, axes: Axes, settings: object, arrays: dict[str, jax.Array]) -> Results:
    names = [name for name in axes.operands if name in arrays]

    def by_name(values: Any) -> dict[str, Any]:
        return dict(zip(names, values, strict=True))

    @jax.jit  # custom_partitioning refuses a function that holds constants itself.
    def whole(*values: jax.Array) -> Results:
        return operation(by_name(values), {})

    def partition(mesh: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        if mesh.empty:
            return mesh, whole, tuple(r.sharding for r in results), tuple(a.sharding for a in arguments)
        layout = Arrival(axes, by_name(arguments), by_name(a.sharding.spec for a in arguments), mesh).layout()

        def on_shard(*values: jax.Array) -> Results:
            manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
            with jax.sharding.use_abstract_mesh(manual):
                return _run_shard(operation, layout, by_name(values))

        def shardings(specs: Any) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in specs)

        return (
            mesh,
            on_shard,
            shardings(layout.result_specs()),
            shardings(layout.operand_specs(names).values()),
        )

    values = [arrays[name] for name in names]
    partitioned = custom_partitioning(whole)
    rule, factor_sizes = _sharding_rule(axes, by_name(values), jax.eval_shape(whole, *values))
    partitioned.def_partition(partition, sharding_rule=rule, **factor_sizes)
    # The body is invisible to the persistent cache, which could otherwise confuse two sets of settings.
    with set_xla_metadata(jax_mla=f"{__version__} {settings}"):
        return partitioned(*values)


def _sharding_rule(axes: Axes, arrays: dict[str, jax.Array], results: Any) -> tuple[str, dict[str, int]]:
    """The rule by which shardings propagate, and the sizes of the factors that it cannot infer."""
    described = [(axes.operands[name], array) for name, array in arrays.items()]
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
    return f"{', '.join(terms[: len(arrays)])} -> {', '.join(terms[len(arrays) :])}", block_sizes
