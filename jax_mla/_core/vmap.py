"""Turns a mapped axis into more of a kernel's batch."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jax_mla._core import checks
from jax_mla._core.axes import BATCH, Axes
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Operands, OperandsT, Operation, Results


def mapped_names(is_mapped: Operands) -> frozenset[str]:
    """Reads what `custom_vmap` gives a rule: the operands' pytree, with a bool for each array."""
    return frozenset(name for name, flag in is_mapped.arrays().items() if flag)


def vmap_over(function: Callable[..., Any], mapped: Collection[str]) -> Callable[..., Any]:
    """Maps the named operands of a function. Any further arguments are static."""

    def over_members(operands: Operands, *static: Any) -> Any:
        members = {name: array for name, array in operands.arrays().items() if name in mapped}
        return jax.vmap(lambda member: function(operands.replace(**member), *static))(members)

    return over_members


def fold_vmap(kernel: Operation[OperandsT], axes: Axes) -> Operation[OperandsT]:
    """Returns `kernel` with a `vmap` rule. A result leads with the batch, or is the only pool's gradient."""
    has_pool_result = any(result.split()[0] != BATCH for result in axes.results)

    @custom_vmap
    def folded(operands: OperandsT) -> Results:
        operands.check_sizes()
        return tuple(vary_like(result, operands) for result in kernel(operands))

    @folded.def_vmap
    def _(size: int, in_batched: list[OperandsT], operands: OperandsT) -> tuple[Any, Any]:
        arrays, mapped = operands.arrays(), set(mapped_names(in_batched[0]))
        member_rows = {name: x.shape[name in mapped] for name, x in arrays.items()}
        batched = {name for name in arrays if axes.operands[name].split()[0] == BATCH}

        def map_by_broadcast(name: str) -> None:
            if name not in mapped:
                arrays[name] = jnp.broadcast_to(arrays[name], (size, *arrays[name].shape))
                mapped.add(name)

        for name in sorted(mapped & axes.hints):
            hint = arrays[name]
            arrays[name] = hint[0] if size else jnp.zeros(hint.shape[1:], hint.dtype)
            mapped.remove(name)
        if has_pool_result and batched:  # Ragged results lack a batch axis only because all operands do.
            for pool in axes.pools:
                map_by_broadcast(pool)
        for index in dict.fromkeys(axes.pools.values()):
            pools = [pool for pool, own in axes.pools.items() if own == index and pool in arrays]
            if mapped.isdisjoint(pools):
                continue
            for name in (index, *pools):
                map_by_broadcast(name)
            arrays[index] = _index_joined_pools(arrays[pools[0]], arrays[index], axes.pool_axes)
            for pool in pools:
                arrays[pool] = jax.lax.collapse(arrays[pool], 0, 2)
                mapped.remove(pool)

        if mapped - batched:
            # Something that the whole batch shares is mapped, so each member needs its own launch.
            members = {name: arrays[name] for name in mapped}
            results = jax.lax.map(lambda member: folded(operands.replace(**arrays | member)), members)
        else:
            for name in sorted(batched):  # The persistent cache needs the same program every time.
                map_by_broadcast(name)
                arrays[name] = jax.lax.collapse(arrays[name], 0, 2)
            leading = [
                member_rows[min(batched if r.split()[0] == BATCH else axes.pools)] for r in axes.results
            ]
            results = tuple(
                result.reshape(size, rows, *result.shape[1:])
                for result, rows in zip(folded(operands.replace(**arrays)), leading, strict=True)
            )
        return results, (True,) * len(results)

    return folded


def _index_joined_pools(pools: jax.Array, indices: jax.Array, pool_axes: int) -> jax.Array:
    """For mapped pools laid end to end. An index outside its own pool stays outside all of them."""
    rows = math.prod(pools.shape[1 : 1 + pool_axes])
    checks.expect_at_most("The number of rows in all mapped caches", len(pools) * rows, checks.INT32_MAX)
    first_row = jax.lax.broadcasted_iota(indices.dtype, indices.shape, 0) * rows
    return jnp.where((indices >= 0) & (indices < rows), indices + first_row, -1)
