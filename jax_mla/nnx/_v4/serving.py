"""One step on a cache: writes the new tokens and the entries that they complete, and attends."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._requests import Requests
from jax_mla.nnx._sharding import Layout
from jax_mla.nnx._v4.cache import DeepseekV4Cache, Step, slots_of
from jax_mla.nnx._v4.compressor import Compressor, Groups
from jax_mla.nnx._v4.key_lists import Queries, in_blocks, shifted, visible_entries, window_of

if TYPE_CHECKING:
    from jax_mla.nnx._v4.layer import DeepseekV4Attention


@jax.jit
def attend_step(layer: "DeepseekV4Attention", x: jax.Array, cache: DeepseekV4Cache, *requests: Any) -> Any:
    """A step is mostly gathers along tokens, which have no rules for Explicit axes. So XLA divides it."""
    mesh = Layout.for_serving(x, layer.q_up.kernel[...]).mesh
    if not mesh.explicit_axes:
        return _attend(layer, x, cache, *requests)
    specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, (x, cache))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(_attend, axes=mesh.explicit_axes, out_sharding=specs)(
            layer, x, cache, *requests
        )


def _attend(
    layer: "DeepseekV4Attention",
    x: jax.Array,
    cache: DeepseekV4Cache,
    requests: Requests,
    window_table: jax.Array,
) -> tuple[jax.Array, DeepseekV4Cache]:
    config, shape, kv_format = layer.config, x.shape, cache.kv_format
    x, longest_chunk = jax.lax.collapse(x, 0, -1), shape[-2]
    if requests.boundaries is None:
        requests = requests._replace(boundaries=jnp.arange(shape[0] + 1, dtype=jnp.int32) * shape[1])
    step, block_table = Step.of(config, cache, requests, window_table, len(x)), requests.table
    q_latent, q, rows = layer.project(x, step.positions)

    # In the ring, the end of a long chunk replaces rows that its start attends to.
    ring, scratch = cache.window, None
    if longest_chunk + config.window - 1 > step.ring_rows:
        scratch, window = _window_in_scratch(step, cache, rows, config.window)
        ring, scratch = jax.lax.optimization_barrier((ring, scratch))  # Read first, to write in place.
    else:
        window = step.ring_slots(step.request, window_of(step.positions, config.window))
    ring = jax_mla.concat_and_cache_mla(rows, None, ring, step.new_slots(), kv_format=kv_format)
    cache = dataclasses.replace(cache, window=ring)

    visible, width, chosen = visible_entries(step.positions, config), 0, None
    if layer.compressor:
        state, entries = _compress(step, layer.compressor, x, cache.entry_state, cache.entries, kv_format)
        cache = dataclasses.replace(cache, entry_state=state, entries=entries)
        width = block_table.shape[1] * entries.shape[1]
    if layer.indexer:
        state, keys = _compress(step, layer.indexer.compressor, x, cache.index_state, cache.index_keys, None)
        cache = dataclasses.replace(cache, index_state=state, index_keys=keys)
        index_q, weights = layer.indexer(x, q_latent, step.positions)
        chosen = jax_mla.lightning_indexer(
            index_q,
            keys,
            weights,
            min(layer.indexer.sizes.topk, width),
            cu_seqlens_q=requests.boundaries,
            block_table=block_table,
            cache_seqlens=requests.lengths // config.compress_ratio,
            causal=False,
            ends=visible,
            implementation=layer.implementation,
        )

    def attend(own: Queries) -> tuple[jax.Array]:
        compressed: dict[str, Any] = {}
        if width:
            slots = slots_of(block_table, entries.shape[1], own.source, own.entries(width))
            compressed = {
                "extra_k_cache": entries,
                "extra_indices_in_kvcache": slots[:, None],
                "extra_topk_length": own.visible,
                "extra_kv_format": kv_format,
            }
        out, _ = jax_mla.flash_mla_with_kvcache(
            own.q[:, None],
            ring if scratch is None else scratch,
            None,
            None,
            config.head_dim,
            softmax_scale=config.softmax_scale,
            indices=own.window[:, None],
            attn_sink=layer.sinks[...],
            kv_format=kv_format,
            implementation=layer.implementation,
            **compressed,
        )
        return (out[:, 0],)

    (out,) = in_blocks(attend, Queries(q, window, step.request, visible, chosen), width)
    out = jnp.where(step.positions[:, None] < 0, 0, layer.output(layer.reduce_groups(out, step.positions)))
    return jnp.where(step.invalid[:, None], jnp.nan, out).reshape(shape), cache


def _window_in_scratch(
    step: Step, cache: DeepseekV4Cache, rows: jax.Array, window: int
) -> tuple[jax.Array, jax.Array]:
    """A cache of the requests' last pages followed by the new `rows`, and each token's window in it."""
    (batch, ring_pages), page_size = step.window_table.shape, step.page_size
    count = min(-(-(window - 1) // page_size) + 1, ring_pages)
    first_page = (step.past - window + 1).clip(0) // page_size
    columns = (first_page[:, None] + jnp.arange(count, dtype=jnp.int32)[None]) % ring_pages
    pages = cache.window.at[jnp.take_along_axis(step.window_table, columns, axis=1).ravel()].get(mode="clip")
    own_slots = len(pages) * page_size + jnp.arange(len(rows), dtype=jnp.int32)
    pages = jnp.pad(pages, [(0, -(-len(rows) // page_size)), (0, 0), (0, 0), (0, 0)])
    scratch = jax_mla.concat_and_cache_mla(rows, None, pages, own_slots, kv_format=cache.kv_format)

    positions = window_of(step.positions, window)
    table = jnp.arange(batch * count, dtype=jnp.int32).reshape(batch, count)
    old = slots_of(table, page_size, step.request, shifted(positions, -first_page[step.request] * page_size))
    new = shifted(positions, own_slots - step.positions)
    return scratch, jnp.where(positions < step.past[step.request, None], old, new)


def _compress(
    step: Step, compressor: Compressor, x: jax.Array, state: Any, pool: Any, kv_format: str | None
) -> tuple[jax.Array, jax.Array]:
    """Writes the tokens into a compressor's `state`, and the entries that they complete into `pool`."""
    ratio = compressor.config.compress_ratio
    most = min(len(x), (len(x) + len(step.lengths) * (ratio - 1)) // ratio)
    groups = Groups.completed_by(step.positions, most, compressor.config)
    request, projected = step.request.at[groups.tokens[:, -1]].get(mode="clip"), compressor.project(x)
    members = jnp.where(
        (groups.places < step.past[request, None])[..., None],
        compressor.members(jax.lax.collapse(state, 0, 2), step.ring_slots(request, groups.places)),
        compressor.members(projected, groups.tokens),
    )
    entries = compressor.pool(members, groups, groups.places[:, -ratio])
    slots = slots_of(step.block_table, pool.shape[1], request, groups.places[:, -1:] // ratio)[:, 0]
    state, entries = jax.lax.optimization_barrier((state, entries))  # Read first, to write in place.
    return (
        jax_mla.concat_and_cache_mla(projected, None, state, step.new_slots()),
        jax_mla.concat_and_cache_mla(entries, None, pool, slots, kv_format=kv_format),
    )
