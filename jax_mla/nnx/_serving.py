"""A serving step: write the new tokens into the cache, and attend to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jax_mla
from jax_mla.nnx._cache import LayerCache
from jax_mla.nnx._new_tokens import NewTokens, Queries
from jax_mla.nnx._products import for_fused_steps
from jax_mla.nnx._projections import WEIGHT_AXES, Places, Projections
from jax_mla.nnx._requests import Requests
from jax_mla.nnx._sharding import Layout, jit_on_mesh


class Step(NamedTuple):
    """The arrays of one call of `decode` or `prefill`."""

    x: jax.Array
    requests: Requests
    positions: jax.Array | None
    indices: jax.Array | None
    kv_scale: Any
    tree_mask: jax.Array | None = None
    shared_prefix_len: Any = None

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.x.shape[:-1]


def _on_mesh(
    layer: Projections, cache: LayerCache, step: Step, layout: Layout
) -> tuple[Projections, LayerCache, Step]:
    """Ragged requests do not divide where their tokens do, so their integers stay whole."""
    integers = layout.spec("batch") if step.requests.boundaries is None else P()
    specs = Step(layout.spec("batch"), integers, integers, integers, P(), integers, P())  # type: ignore[arg-type]
    # A cache that was made under no mesh joins this one.
    cache = layout.reshard(cache, jax.tree.map(lambda pages: jax.typeof(pages).sharding.spec, cache))
    return layout.reshard(layer, layout.weight_specs(layer, WEIGHT_AXES)), cache, layout.reshard(step, specs)


def _rope_positions(step: Step, cache_positions: jax.Array) -> jax.Array:
    if step.positions is not None:
        return step.positions
    if step.tree_mask is None:
        return cache_positions
    # A draft stands right after its ancestors. It skips the other branches that the cache holds before it.
    column = jax.lax.broadcasted_iota(jnp.int32, step.tree_mask.shape, len(step.tokens))
    skipped = ~step.tree_mask & (column < step.requests.offsets(step.tokens)[..., None])
    return cache_positions - skipped.sum(axis=-1, dtype=jnp.int32)


def _new_tokens(layer: Projections, step: Step, page_size: int) -> NewTokens:
    requests = step.requests
    cache_positions = requests.positions(step.tokens, page_size)
    positions = _rope_positions(step, cache_positions)
    last = requests.for_tokens(requests.largest(positions), step.tokens) if layer.config.long_rope else None
    x, places, slots = jax.tree.map(
        lambda array: jax.lax.collapse(array, 0, len(step.tokens)),
        (step.x, Places(positions, last), requests.slots(cache_positions, page_size)),
    )
    return NewTokens(x, places, slots, step.kv_scale)


def _chosen_keys(
    layer: Projections, step: Step, cache: LayerCache, queries: Queries
) -> tuple[jax.Array, jax.Array]:
    """Their positions, and their slots."""
    requests, page_size = step.requests, cache.rows.shape[1]
    if step.indices is not None:
        own = requests.positions(step.tokens, page_size)
        chosen = jnp.where(step.indices <= own[..., None], step.indices, -1)
        return chosen, requests.slots(chosen, page_size)
    assert layer.config.indexer and queries.for_indexer and cache.index_keys is not None
    q, weights = queries.for_indexer
    return jax_mla.lightning_indexer(
        q,
        cache.index_keys,
        weights,
        layer.config.indexer.topk,
        block_table=requests.table,
        cache_seqlens=requests.lengths,
        cu_seqlens_q=requests.boundaries,
        return_slots=True,
        implementation=layer.implementation,
    )


@jit_on_mesh
def decode(
    layer: Projections, cache: LayerCache, given: Step, batch_invariant: bool
) -> tuple[jax.Array, LayerCache, jax.Array | None]:
    """Returns the output, the cache, and the keys that a sparse layer chose."""
    layout = Layout.for_serving(given.x, layer.k_up.kernel[...])
    layer, cache, step = _on_mesh(layer, cache, given, layout)
    new, requests, chosen = _new_tokens(layer, step, cache.rows.shape[1]), step.requests, None
    cache, queries = new.for_decode(layer, cache, step.indices is None, layout)
    queries = jax.tree.map(lambda x: x.reshape(*step.tokens, *x.shape[1:]), queries)
    if layer.config.indexer:
        chosen, slots = _chosen_keys(layer, step, cache, queries)
        # Indices cannot say that a request is wrong, but a negative count of them gives NaN.
        counts = jnp.where(requests.are_wrong(cache.rows), -1, chosen.shape[-1])
        keys: Any = {
            "indices": slots,
            "topk_length": counts
            if requests.boundaries is None
            else requests.for_tokens(counts, step.tokens),
        }
    else:
        keys = {
            "causal": True,
            "window": layer.config.window,
            "tree_mask": step.tree_mask,
            "shared_prefix_len": step.shared_prefix_len,
        }
    out, _ = jax_mla.flash_mla_with_kvcache(
        queries.absorbed,
        cache.rows,
        requests.table,
        requests.lengths,
        layer.config.kv_rank,
        softmax_scale=layer.config.softmax_scale,
        attn_sink=layer.attn_sink,
        descale_k=step.kv_scale,
        kv_format=cache.kv_format,
        enable_batch_invariant=batch_invariant,
        cu_seqlens_q=requests.boundaries,
        implementation=layer.implementation,
        **keys,
    )
    values = jax_mla.expand_values(out, layer.v_up.kernel[...], implementation=for_fused_steps(layer))
    return layer.joined(values, given.x, layout), cache, chosen


@jit_on_mesh
def prefill(
    layer: Projections, cache: LayerCache, given: Step, max_keys: int
) -> tuple[jax.Array, LayerCache]:
    config, layout = layer.config, Layout.for_serving(given.x, layer.k_up.kernel[...])
    # Every query may see every key, so only dividing the heads also divides the expanded keys.
    if config.heads % layout.shards(layout.heads + layout.batch) == 0:
        layout = layout._replace(batch=(), heads=layout.heads + layout.batch)
    layer, cache, step = _on_mesh(layer, cache, given, layout)
    new, requests = _new_tokens(layer, step, cache.rows.shape[1]), step.requests
    cache, q_latent, _ = new.compress(layer, cache)
    assert requests.boundaries is not None

    starts, keys = None, requests.lengths
    if config.window:
        starts = (keys - requests.counts(step.tokens) + 1 - min(config.window, 2**30)).clip(0)
        keys -= starts
    # A wrong request takes no room, so that it moves no other's keys.
    is_wrong = requests.are_wrong(cache.rows, starts) | (keys > max_keys)
    has_tokens = requests.largest(jnp.zeros(step.tokens, jnp.int32)) == 0
    key_boundaries = jnp.pad(jnp.where(has_tokens & ~is_wrong, keys, 0).cumsum(), (1, 0))
    rows = jax_mla.gather_cache(
        cache.rows,
        requests.table,
        key_boundaries,
        max_keys,
        cache_starts=starts,
        kv_format=cache.kv_format,
        scale=step.kv_scale,
    )
    out, _ = jax_mla.flash_attn_varlen_func(
        layer.queries(q_latent, new.places),
        *layer.keys_and_values(*jnp.split(rows.astype(layer.dtype), [config.kv_rank], axis=-1)),
        requests.boundaries,
        key_boundaries,
        softmax_scale=config.softmax_scale,
        causal=True,
        attn_sink=layer.attn_sink,
        window=config.window,
        implementation=layer.implementation,
    )
    y = layer.joined(out, given.x, layout)
    return jnp.where(requests.for_tokens(is_wrong, step.tokens, False)[:, None], jnp.nan, y), cache
