"""Attention over whole sequences, written for one shard of the batch, the sequence and the heads."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mla
from jax_mla.nnx._indexer import IndexerInputs, divergence
from jax_mla.nnx._projections import UP_PROJECTIONS, WEIGHT_AXES, Latents, Places, Projections
from jax_mla.nnx._sequence import Documents, Shards
from jax_mla.nnx._sharding import Layout, jit_on_mesh


class Batch(NamedTuple):
    """The arrays of one call, all `[batch, len, ...]`."""

    x: jax.Array
    positions: jax.Array | None
    segment_ids: jax.Array | None
    indices: jax.Array | None


class Flags(NamedTuple):
    permuted: bool
    with_loss: bool
    with_indices: bool
    with_max_logits: bool


class Results(NamedTuple):
    """None unless it was asked for."""

    out: Any
    loss: Any = None
    indices: Any = None
    max_logits: Any = None


@jit_on_mesh
def attend(layer: Projections, batch: Batch, flags: Flags) -> Results:
    layout = Layout.for_training(batch.x, layer.k_up.kernel[...], layer.mesh_axes)
    tokens, by_head = layout.spec("batch", "sequence"), layout.spec("batch", "sequence", "heads")
    weights = layout.weight_specs(layer, WEIGHT_AXES)
    layer, on_shard = layout.reshard(layer, weights), functools.partial(_on_shard, flags=flags, layout=layout)
    if layout.batch or layout.sequence or layout.heads:
        on_shard = jax.shard_map(
            on_shard,
            mesh=layout.mesh,
            in_specs=(weights, tokens),
            out_specs=Results(by_head, tokens, tokens, by_head),
            axis_names={*layout.mesh.explicit_axes, *layout.mesh.auto_axes},
        )
    results = on_shard(layer, layout.reshard(batch, tokens))
    return results._replace(out=layer.joined(results.out, batch.x, layout))


def _on_shard(layer: Projections, batch: Batch, flags: Flags, layout: Layout) -> Results:
    """Returns `out` before the output projection."""
    shards, (rows, length, _) = Shards(layout.sequence), batch.x.shape
    positions, segment_ids = shards.gather((batch.positions, batch.segment_ids))
    if positions is None:
        positions = jax.lax.broadcasted_iota(jnp.int32, (rows, length * shards.number), 1)
    documents = Documents.of(positions, segment_ids, flags.permuted)
    places = Places(positions, documents.largest(positions) if layer.config.long_rope else None)
    own_places = jax.tree.map(shards.own_tokens, places)
    latents, for_indexer = layer.compress(batch.x, own_places)

    if not layer.config.indexer:
        masks = {
            "segment_ids": None if segment_ids is None else documents.first,
            "positions": documents.place if flags.permuted else None,
        }
        return _attend_densely(layer, latents, places, masks, shards, flags)
    if batch.indices is None:
        assert for_indexer
        indices = _choose_keys(layer, for_indexer, documents, segment_ids is not None, shards)
    else:
        indices = _only_visible(batch.indices, documents, shards)
    return _attend_sparsely(layer, latents, for_indexer, own_places, indices, layout, flags)


def _with_own_heads(layer: Projections, shards: Shards) -> Projections:
    layer = nnx.clone(layer)
    for name in UP_PROJECTIONS:
        kernel = getattr(layer, name).kernel
        kernel.set_value(shards.own_heads(kernel[...].astype(layer.dtype), axis=1))
    if layer.sinks is not None:
        layer.sinks.set_value(shards.own_heads(layer.sinks[...], axis=0))
    return layer


def _attend_densely(
    layer: Projections, latents: Latents, places: Places, masks: Any, shards: Shards, flags: Flags
) -> Results:
    """Each shard of the sequence takes some heads of all tokens, and expands only those from the latents.

    That divides the keys' memory, and balances the work under a causal mask in any order of tokens.
    """
    config, heads = layer.config, layer.k_up.kernel.shape[1]
    own = _with_own_heads(layer, shards) if shards.axes else layer

    def expanded(method: Any, parts: Any, *others: Any) -> Any:
        """The backward pass gathers the latents again, which costs less than holding them."""
        expand = lambda own, parts, others: method(own, *shards.gather(parts), *others)
        return (jax.checkpoint(expand) if shards.axes else expand)(own, parts, others)

    # With few heads left on a shard, their queries are smaller than the latent that they come from.
    if shards.axes and own.k_up.kernel.shape[1] * (config.nope_dim + config.rope_dim) < latents.q.shape[-1]:
        q = jax.tree.map(shards.to_heads, layer.queries(latents.q, jax.tree.map(shards.own_tokens, places)))
    else:
        q = expanded(Projections.queries, [latents.q], places)
    attended = jax_mla.mla_attention(
        q,
        *expanded(Projections.keys_and_values, [latents.kv, latents.k_rope]),
        softmax_scale=config.softmax_scale,
        causal=True,
        attn_sink=own.attn_sink,
        window=config.window,
        return_stats=flags.with_max_logits,
        implementation=layer.implementation,
        **masks,
    )
    if not flags.with_max_logits:
        return Results(shards.to_tokens(attended, heads))
    return Results(shards.to_tokens(attended[0], heads), max_logits=shards.to_tokens(attended[1], heads))


def _choose_keys(
    layer: Projections, inputs: IndexerInputs, documents: Documents, is_packed: bool, shards: Shards
) -> jax.Array:
    """Indices into the whole row. The indexer takes each document's queries and keys as one run."""
    assert layer.config.indexer
    q, k, weights = jax.lax.stop_gradient(inputs._replace(k=shards.gather(inputs.k)))
    place, first = shards.own_tokens(documents.place), shards.own_tokens(documents.first)
    length, topk = k.shape[1], min(layer.config.indexer.topk, k.shape[1])
    pick, to_sort = jax.vmap(lambda tokens, index: tokens[index]), None
    if documents.order is not None:
        k, to_sort = pick(k, documents.order), jnp.argsort(place, axis=1)
        q, weights, place, first = (pick(part, to_sort) for part in (q, weights, place, first))

    def in_row(inputs: IndexerInputs, starts: jax.Array, place: jax.Array, first: jax.Array) -> jax.Array:
        of_keys, of_queries = jnp.array([0, length]), jnp.array([0, len(place)])
        if is_packed:
            (of_keys,) = jnp.nonzero(starts, size=length + 1, fill_value=length)
            is_whole = len(place) == length
            of_queries = of_keys if is_whole else jnp.searchsorted(place, of_keys, method="scan_unrolled")
        return jax_mla.lightning_indexer(
            *inputs,
            topk,
            cu_seqlens_q=of_queries,
            cu_seqlens_kv=of_keys,
            causal=False,
            ends=place - first + 1,
            implementation=layer.implementation,
        )

    chosen = jax.vmap(in_row)(IndexerInputs(q, k, weights), documents.starts, place, first)
    places = chosen + first[..., None]
    if to_sort is None:
        return jnp.where(chosen < 0, -1, places)
    return pick(jnp.where(chosen < 0, -1, pick(documents.order, places)), jnp.argsort(to_sort, axis=1))


def _only_visible(indices: jax.Array, documents: Documents, shards: Shards) -> jax.Array:
    """Skips given indices that point at a later token, or into another document."""
    places = indices if documents.order is None else jax.vmap(jnp.take)(documents.place, indices)
    first, last = (shards.own_tokens(limit)[..., None] for limit in (documents.first, documents.place))
    return jnp.where((indices >= 0) & (first <= places) & (places <= last), indices, -1)


def _attend_sparsely(
    layer: Projections,
    latents: Latents,
    for_indexer: IndexerInputs | None,
    places: Places,
    indices: jax.Array,
    layout: Layout,
    flags: Flags,
) -> Results:
    """The queries stay where they are, and every shard gets all latent rows."""
    config, shards = layer.config, Shards(layout.sequence)
    options: Any = {"sm_scale": config.softmax_scale, "implementation": layer.implementation}
    rows = shards.gather(jnp.concatenate([latents.kv, latents.k_rope], axis=-1))
    inputs = layer.absorbed_queries(latents.q, places), rows, indices
    ordinal = jax.lax.broadcasted_iota(jnp.int32, indices.shape, 2) + 1
    counts = jnp.where(indices >= 0, ordinal, 0).max(axis=-1, initial=0)
    in_row: Any = functools.partial(
        jax_mla.flash_mla_sparse_fwd, d_v=config.kv_rank, attn_sink=layer.attn_sink, **options
    )
    out, max_logits, lse = jax.vmap(in_row)(*inputs, topk_length=counts)
    loss = None
    if flags.with_loss:
        assert for_indexer
        weigh: Any = functools.partial(jax_mla.sparse_attention_probs, **options)
        probabilities = jax.vmap(weigh)(*inputs, lse)
        score = functools.partial(jax_mla.indexer_scores, implementation=layer.implementation)
        scores = jax.vmap(score)(*for_indexer._replace(k=shards.gather(for_indexer.k)), indices)
        loss = divergence(
            jax.lax.psum(probabilities, layout.heads) if layout.heads else probabilities, scores
        )
    return Results(
        layer.values_of(out),
        loss,
        indices if flags.with_indices else None,
        max_logits if flags.with_max_logits else None,
    )
