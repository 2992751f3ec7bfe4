"""Attention over whole sequences, written for one shard of the batch, the sequence and the heads."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import jax_mla
from jax_mla.nnx._choice import Choice, choose_keys, given_keys, trains_under_mask
from jax_mla.nnx._indexer import IndexerInputs
from jax_mla.nnx._projections import UP_PROJECTIONS, WEIGHT_AXES, Latents, Places, Projections
from jax_mla.nnx._sequence import Documents, Shards, pick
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
    dense_warm_up: bool
    deterministic: bool


class Results(NamedTuple):
    """None unless it was asked for."""

    out: Any
    loss: Any = None
    indices: Any = None
    max_logits: Any = None


class _Attended(NamedTuple):
    """For a shard's own tokens. A statistic is None unless something needs it."""

    out: jax.Array
    max_logits: jax.Array | None = None
    lse: jax.Array | None = None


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

    choice = None
    if batch.indices is not None:
        choice = given_keys(batch.indices, documents, shards)
    elif for_indexer:
        choice = choose_keys(layer, for_indexer, documents, segment_ids is not None, layout)
        choice = choice._replace(indices=checkpoint_name(choice.indices, "jax_mla"))
    attended_to = None if flags.dense_warm_up else choice

    heads, length = layer.k_up.kernel.shape[1], positions.shape[1]
    gathers = attended_to and not trains_under_mask(layer.config, heads, length, attended_to.indices.shape[2])
    if attended_to and gathers:
        attended = _attend_sparsely(layer, latents, own_places, attended_to.indices, shards, flags)
    else:
        masks = {
            "segment_ids": None if segment_ids is None else documents.first,
            "positions": documents.place if flags.permuted else None,
        }
        # With room for every key, the indexer chooses them all.
        if attended_to and (batch.indices is not None or attended_to.indices.shape[2] < length):
            masks["indices"] = shards.gather(attended_to.indices)
        attended = _attend_densely(layer, latents, places, masks, shards, flags)

    loss = None
    if flags.with_loss:
        assert for_indexer and attended.lse is not None
        target = _Target(latents, own_places, attended.lse, bool(gathers))
        loss = _indexer_loss(layer, for_indexer, target, attended_to, documents, layout, flags)
    return Results(
        attended.out,
        loss,
        choice.indices if choice and flags.with_indices else None,
        attended.max_logits if flags.with_max_logits else None,
    )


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
) -> _Attended:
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
    with_stats = flags.with_max_logits or flags.with_loss
    attended = jax_mla.mla_attention(
        q,
        *expanded(Projections.keys_and_values, [latents.kv, latents.k_rope]),
        softmax_scale=config.softmax_scale,
        causal=True,
        attn_sink=own.attn_sink,
        window=config.window,
        deterministic=flags.deterministic,
        return_stats=with_stats,
        implementation=layer.implementation,
        **masks,
    )
    return _Attended(*(shards.to_tokens(part, heads) for part in (attended if with_stats else [attended])))


def _attend_sparsely(
    layer: Projections, latents: Latents, places: Places, indices: jax.Array, shards: Shards, flags: Flags
) -> _Attended:
    """The queries stay where they are, and every shard gets all latent rows."""
    ordinal = jax.lax.broadcasted_iota(jnp.int32, indices.shape, 2) + 1
    in_row: Any = functools.partial(
        jax_mla.flash_mla_sparse_fwd,
        sm_scale=layer.config.softmax_scale,
        d_v=layer.config.kv_rank,
        attn_sink=layer.attn_sink,
        deterministic=flags.deterministic,
        implementation=layer.implementation,
    )
    out, *statistics = jax.vmap(in_row)(
        layer.absorbed_queries(latents.q, places),
        jnp.concatenate(shards.gather([latents.kv, latents.k_rope]), axis=-1),
        indices,
        topk_length=jnp.where(indices >= 0, ordinal, 0).max(axis=-1, initial=0),
    )
    return _Attended(layer.values_of(out), *statistics)


class _Target(NamedTuple):
    """The attention that the indexer learns to imitate, for a shard's own tokens."""

    latents: Latents
    places: Places
    lse: jax.Array
    gathered: bool


def _indexer_loss(
    layer: Projections,
    inputs: IndexerInputs,
    target: _Target,
    choice: Choice | None,
    documents: Documents,
    layout: Layout,
    flags: Flags,
) -> jax.Array:
    """Without a choice, over all keys that a token sees. XLA shares the projections with the attention."""
    config, shards = layer.config, Shards(layout.sequence)
    # Expanded keys take a third of the products, but every shard would hold those of the whole row.
    absorbs = target.gathered or shards.number * config.nope_dim > 2 * config.kv_rank

    def of(inputs: IndexerInputs, layer: Projections, latents: Latents, lse: jax.Array) -> jax.Array:
        kv, k_rope, index_k = shards.gather((latents.kv, latents.k_rope, inputs.k))
        keys: Any = choice and choice._asdict()
        if not choice:
            keys = {
                "starts": shards.own_tokens(documents.first),
                "ends": shards.own_tokens(documents.place) + 1,
            }
            if documents.order is not None:
                kv, k_rope, index_k = pick((kv, k_rope, index_k), documents.order)
        if absorbs:
            q, k = layer.absorbed_queries(latents.q, target.places), (kv[:, :, None], k_rope[:, :, None])
        else:
            q, (k, _) = layer.queries(latents.q, target.places), layer.keys_and_values(kv, k_rope)
        return jax_mla.indexer_loss(
            *inputs._replace(k=index_k),
            q,
            k,
            lse,
            softmax_scale=config.softmax_scale,
            axis_name=layout.heads,
            deterministic=flags.deterministic,
            implementation=layer.implementation,
            **keys,
        )

    # Over all keys, the backward pass needs q and k too. Making them again costs less than holding them.
    loss = jax.checkpoint(of) if shards.axes and not choice else of
    return loss(inputs, *jax.lax.stop_gradient((layer, target.latents, target.lse)))
