"""A serving step: write the new tokens into the cache, and attend to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jax_mla
from jax_mla.nnx._cache import LayerCache
from jax_mla.nnx._choice import prefills_under_mask
from jax_mla.nnx._new_tokens import NewTokens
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
    layer: Projections, step: Step, cache: LayerCache, for_indexer: tuple[jax.Array, jax.Array] | None
) -> tuple[jax.Array, jax.Array]:
    """Their positions, and their slots."""
    requests, page_size = step.requests, cache.rows.shape[1]
    if step.indices is not None:
        own = requests.positions(step.tokens, page_size)
        chosen = jnp.where(step.indices <= own[..., None], step.indices, -1)
        return chosen, requests.slots(chosen, page_size)
    assert layer.config.indexer and for_indexer and cache.index_keys is not None
    q, weights = for_indexer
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
        chosen, slots = _chosen_keys(layer, step, cache, queries.for_indexer)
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
    values = jax_mla.expand_values(
        out, layer.v_up.kernel[...], prefetch=layer.output.kernel[...], implementation=for_fused_steps(layer)
    )
    return layer.joined(values, given.x, layout), cache, chosen


def _takes_mask(layer: Projections, step: Step, page_size: int, max_keys: int, layout: Layout) -> bool:
    """Expanded keys leave the tokens undivided, and every shard of them would repeat the indexer's work."""
    config, longest = layer.config, min(max_keys, step.requests.capacity(page_size))
    assert config.indexer
    topk = config.indexer.topk if step.indices is None else step.indices.shape[-1]
    return layout.shards(layout.batch) == 1 and prefills_under_mask(
        config, config.heads // layout.shards(layout.heads), len(step.x), max_keys, longest, topk
    )


def _attend_under_mask(
    q: Any,
    k: Any,
    v: jax.Array,
    chosen: jax.Array,
    requests: Requests,
    key_boundaries: jax.Array,
    **options: Any,
) -> jax.Array:
    """All requests form one row, in which each is a segment."""
    tokens, boundaries = chosen.shape[:1], requests.boundaries
    assert boundaries is not None
    owners, token = requests.owners(tokens), jnp.arange(len(chosen), dtype=jnp.int32)
    first_keys = requests.for_tokens(key_boundaries[:-1], tokens)
    key_owners = jnp.searchsorted(key_boundaries[1:], jnp.arange(len(v)), side="right", method="compare_all")
    keys = {
        "segment_ids": owners,
        "kv_segment_ids": key_owners,
        "indices": jnp.where(chosen < 0, -1, first_keys[:, None] + chosen),
    }
    row = jax.tree.map(lambda array: array[None], {"q": q, "k": k, "v": v} | keys)
    out = jax_mla.mla_attention(**row, **options)[0]
    has_wrong_boundaries = (owners < 0) & (boundaries[0] <= token) & (token < boundaries.max())
    does_not_fit = requests.for_tokens(key_boundaries[1:] > len(v), tokens, False)
    return jnp.where((has_wrong_boundaries | does_not_fit)[:, None, None], jnp.nan, out)


@jit_on_mesh
def prefill(
    layer: Projections, cache: LayerCache, given: Step, max_keys: int
) -> tuple[jax.Array, LayerCache, jax.Array | None]:
    config, layout = layer.config, Layout.for_serving(given.x, layer.k_up.kernel[...])
    if config.indexer and not _takes_mask(layer, given, cache.rows.shape[1], max_keys, layout):
        return decode(layer, cache, given, False)
    # Every query may see every key, so only dividing the heads also divides the expanded keys.
    if config.heads % layout.shards(layout.heads + layout.batch) == 0:
        layout = layout._replace(batch=(), heads=layout.heads + layout.batch)
    layer, cache, step = _on_mesh(layer, cache, given, layout)
    new, requests = _new_tokens(layer, step, cache.rows.shape[1]), step.requests
    cache, q_latent, index_weights = new.compress(layer, cache)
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
    q, chosen = layer.queries(q_latent, new.places), None
    k, v = layer.keys_and_values(*jnp.split(rows.astype(layer.dtype), [config.kv_rank], axis=-1))
    options: Any = {
        "softmax_scale": config.softmax_scale,
        "attn_sink": layer.attn_sink,
        "implementation": layer.implementation,
    }
    if config.indexer:
        for_indexer = None
        if layer.indexer and index_weights is not None:
            for_indexer = layer.indexer.rotate(layer.indexer.query(q_latent), *new.places), index_weights
        chosen, _ = _chosen_keys(layer, step, cache, for_indexer)
        out = _attend_under_mask(q, k, v, chosen, requests, key_boundaries, **options)
    else:
        out, _ = jax_mla.flash_attn_varlen_func(
            q, k, v, requests.boundaries, key_boundaries, causal=True, window=config.window, **options
        )
    y = layer.joined(out, given.x, layout)
    return jnp.where(requests.for_tokens(is_wrong, step.tokens, False)[:, None], jnp.nan, y), cache, chosen
