"""The top-k and the indexer as operations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._cache.shards import OwnPages, PageShard
from jax_mla._core.axes import BATCH, Axes
from jax_mla._core.backend import Backend, on_backend, require_platform
from jax_mla._core.blocks import map_blocks
from jax_mla._core.checks import INT32_MAX
from jax_mla._core.layout import MeshAxes
from jax_mla._core.mesh import vary_like, vary_together
from jax_mla._core.operands import OperandsT, Results
from jax_mla._core.sharding import distribute
from jax_mla._core.vmap import fold_vmap
from jax_mla._indexer import cuda, xla
from jax_mla._indexer.call import IndexerOperands, IndexerSettings, ScoreOperands, TopKOperands

_SCRATCH_SCORES = 2**27 + 2**23  # A little over 512 MiB, so that padding does not split 4,096 by 32,768.


def _run(function: Any, axes: Axes, operands: OperandsT, backend: Backend) -> Results:
    """`function` takes the back end's module, and the operands."""
    return on_backend(backend, *(fold_vmap(functools.partial(function, m), axes) for m in (cuda, xla)))(
        operands
    )


def _top_k(operands: TopKOperands, k: int, backend: Backend) -> jax.Array:
    def choose(module: Any, operands: TopKOperands) -> Results:
        if operands.scores.size == 0 or k == 0:
            return (jnp.full((len(operands.scores), k), -1, jnp.int32),)
        return (module.top_k(operands, k),)

    return _run(choose, Axes.of(operands, ["batch k"], BATCH), operands, backend)[0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def top_k(operands: TopKOperands, k: int, backend: Backend) -> jax.Array:
    """Here the operands have any number of axes in place of the batch. Merging sharded ones would gather."""
    labels = " ".join(f"rows{axis}" for axis in range(operands.scores.ndim - 1))
    axes = Axes({"scores": f"{labels} _", "starts": labels, "ends": labels}, (f"{labels} _",))

    def on_shard(operands: TopKOperands, _: MeshAxes) -> Results:
        leading = operands.scores.shape[:-1]
        rows = jax.tree.map(lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), operands)
        return (_top_k(rows, k, backend).reshape(*leading, k),)

    operands = jax.lax.stop_gradient(operands.replace(scores=require_platform(backend, operands.scores)))
    return distribute(on_shard, axes, (k, backend))(vary_together(operands))[0]


def _choose_keys(operands: ScoreOperands, settings: IndexerSettings, backend: Backend) -> Results:
    # Taken before vmap lays the members' keys end to end.
    width, pool_slots = operands.capacity, math.prod(operands.keys.shape[:2])

    def choose(module: Any, operands: ScoreOperands) -> Results:
        shape, table = (len(operands.q), settings.topk), operands.table
        if 0 in (*shape, width, len(operands.keys)) or (table is not None and len(table) == 0):
            nothing = jnp.full(shape, -1, jnp.int32)
            return settings.asked_for(nothing, nothing, jnp.full(shape, -jnp.inf, jnp.float32))

        def of_block(per_token: dict[str, jax.Array]) -> Results:
            own = operands.replace(**per_token)
            results = [vary_like(result, own.q) for result in module.choose(own, settings, width)]
            if settings.returns_slots and math.prod(own.keys.shape[:2]) > pool_slots:
                results[1] = jnp.where(results[1] < 0, -1, results[1] % pool_slots)
            return tuple(results)

        # A block's copy of its queries counts too.
        per_row = width + math.prod(operands.q.shape[1:]) // 4
        per_token = {
            name: x for name, x in operands.arrays().items() if axes.operands[name].startswith(BATCH)
        }
        return map_blocks(of_block, per_token, _SCRATCH_SCORES // per_row)

    is_packed = operands.table is None
    pools = {"keys": "sources", "scales": "sources"} if is_packed else {"keys": "table", "table": "sources"}
    axes = Axes.of(operands, settings.asked_for(*["batch topk"] * 3), BATCH, pools=pools)
    return _run(choose, axes, operands, backend)


def _choose_across_pages(
    operands: ScoreOperands,
    table: jax.Array,
    settings: IndexerSettings,
    backend: Backend,
    mesh_axes: tuple[str, ...],
) -> Results:
    """Each device chooses among the keys that it holds, and all choose among those."""
    pages, sources = OwnPages.of(PageShard.along(mesh_axes), table, operands.keys), operands.sources
    own = operands.replace(table=pages.table, ends=pages.keys_before(sources, operands.ends))
    positions, scores = _choose_keys(
        own, settings._replace(returns_slots=False, returns_scores=True), backend
    )
    positions = jnp.where(positions < 0, INT32_MAX, pages.position_of(sources[:, None], positions))

    def from_all(part: jax.Array) -> jax.Array:
        return jax.lax.all_gather(part, mesh_axes, axis=1, tiled=True)

    positions, scores = jax.lax.sort_key_val(from_all(positions), from_all(scores))
    candidates = TopKOperands(scores=scores, ends=(positions != INT32_MAX).sum(axis=1, dtype=jnp.int32))
    chosen = _top_k(candidates, settings.topk, backend)
    positions = xla.pick(positions, chosen, -1)
    return settings.asked_for(positions, xla.slots(operands, positions), xla.pick(scores, chosen, -jnp.inf))


def choose_keys(operands: IndexerOperands, settings: IndexerSettings, backend: Backend) -> Results:
    """Returns the positions, and then their slots and their scores if the settings ask."""

    def on_shard(operands: IndexerOperands, mesh_axes: MeshAxes) -> Results:
        (rows, q_len), table, sources = operands.ends.shape, operands.table, operands.sources
        if sources is None:
            sources = vary_like(jnp.arange(rows, dtype=jnp.int32), operands.q)
        per_token = {
            name: jax.lax.collapse(getattr(operands, name), 0, 2) for name in ("q", "weights", "ends")
        }
        # XLA would launch a kernel for a bare iota in every layer. This it shares between them.
        per_token["sources"] = jnp.where(per_token["ends"] > 0, jnp.repeat(sources, q_len), 0)
        flat = ScoreOperands(**operands.arrays() | per_token)
        if "pages" in mesh_axes and table is not None and table.size:
            chosen = _choose_across_pages(flat, table, settings, backend, mesh_axes["pages"])
        else:
            chosen = _choose_keys(flat, settings, backend)
        return tuple(part.reshape(rows, q_len, settings.topk) for part in chosen)

    axes = Axes.of(
        operands,
        settings.asked_for(*["batch q_len topk"] * 3),
        "batch q_len" if operands.table is None else "batch q_len pages",
        {"requests": BATCH} if operands.sources is None else {},
        stationary=frozenset({"pages"}),
    )
    operands = jax.lax.stop_gradient(operands.replace(q=require_platform(backend, operands.q)))
    return distribute(on_shard, axes, (settings, backend))(vary_together(operands))
