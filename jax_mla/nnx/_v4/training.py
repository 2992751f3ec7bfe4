"""Attention over whole sequences, written for one shard of the batch, the sequence and the heads."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

import jax_mla
from jax_mla.nnx._sequence import Documents, Shards
from jax_mla.nnx._sharding import Layout
from jax_mla.nnx._v4.compressor import Compressor, Groups
from jax_mla.nnx._v4.key_lists import Queries, in_blocks, shifted, visible_entries, window_of
from jax_mla.nnx._v4.weights import WEIGHT_AXES

if TYPE_CHECKING:
    from jax_mla.nnx._v4.layer import DeepseekV4Attention


class Flags(NamedTuple):
    with_loss: bool
    dense_warm_up: bool
    deterministic: bool


@functools.partial(jax.jit, static_argnames="flags")
def attend_sequences(
    layer: "DeepseekV4Attention", x: jax.Array, positions: Any, segment_ids: Any, flags: Flags
) -> tuple[jax.Array, jax.Array | None]:
    layout = Layout.for_training(x, layer.q_up.kernel[...], layer.mesh_axes)
    tokens, weights = layout.spec("batch", "sequence"), layout.weight_specs(layer, WEIGHT_AXES)

    def on_shard(layer: "DeepseekV4Attention", batch: Any) -> Any:
        x, (positions, ids) = batch[0], Shards(layout.sequence).gather(batch[1:])
        length = x.shape[1] * layout.shards(layout.sequence)
        documents = Documents.of(jnp.zeros((len(x), length), jnp.int32), ids, permuted=False)
        of_row = functools.partial(_attend_row, layer, layout, 1 if ids is None else length, flags)
        return jax.vmap(of_row)(x, positions, documents)

    attend: Any = on_shard
    if layout.batch or layout.sequence or layout.heads:
        attend = jax.shard_map(
            on_shard,
            mesh=layout.mesh,
            in_specs=(weights, tokens),
            out_specs=(layout.spec("batch", "sequence", "heads"), tokens),
            axis_names={*layout.mesh.explicit_axes, *layout.mesh.auto_axes},
        )
    layer = layout.reshard(layer, weights)
    by_group, loss = attend(layer, layout.reshard((x, positions, segment_ids), tokens))
    return layer.output(by_group, out_sharding=layout.typed(jax.typeof(x).sharding.spec)), loss


def _own(shards: Shards, row: jax.Array) -> jax.Array:
    return shards.own_tokens(row[None])[0]


def _gather(shards: Shards, part: jax.Array) -> jax.Array:
    return shards.gather(part[None])[0]


def _attend_row(
    layer: "DeepseekV4Attention",
    layout: Layout,
    most_documents: int,
    flags: Flags,
    x: jax.Array,
    positions: jax.Array | None,
    documents: Documents,
) -> tuple[jax.Array, jax.Array | None]:
    """`x` is this shard's part of the row. The keys are all the row's tokens, and then its entries."""
    config, shards, length = layer.config, Shards(layout.sequence), len(documents.first)
    options: Any = {"implementation": layer.implementation}
    places = documents.place - documents.first
    positions = places if positions is None else positions
    own_places, own_positions, first = (_own(shards, a) for a in (places, positions, documents.first))
    q_latent, q, rows = layer.project(x, own_positions)

    keys, visible = _gather(shards, rows), visible_entries(own_places, config)
    first_entry, chosen = jnp.zeros_like(first), None
    if layer.compressor:
        entries_before = jnp.pad(Groups.end_at(places, config).cumsum(dtype=jnp.int32), (1, 0))
        compress = functools.partial(_entries, shards, places, positions, entries_before)
        keys, first_entry = jnp.concatenate([keys, compress(layer.compressor, x)]), entries_before[first]
    width = len(keys) - length
    for_loss: Any = {"starts": first_entry, "ends": first_entry + visible}
    if layer.indexer:
        # The indexer learns from its own loss, and teaches nothing else.
        x, q_latent = jax.lax.stop_gradient((x, q_latent))
        index_q, weights = layer.indexer(x, q_latent, own_positions)
        index_k = compress(layer.indexer.compressor, x)
    if layer.indexer and not flags.dense_warm_up:
        (boundaries,) = jnp.nonzero(documents.starts, size=most_documents + 1, fill_value=length)
        chosen, scores = jax_mla.lightning_indexer(
            index_q,
            index_k,
            weights,
            min(layer.indexer.sizes.topk, width),
            cu_seqlens_q=(boundaries - shards.rank * len(x)).clip(0, len(x)),
            cu_seqlens_kv=entries_before[boundaries],
            causal=False,
            ends=visible,
            return_scores=True,
            **options,
        )
        chosen = checkpoint_name(chosen, "jax_mla")
        for_loss = {"indices": shifted(chosen, first_entry), "scores": scores}

    def attend(own: Queries) -> tuple[jax.Array, jax.Array]:
        out, _, lse = jax_mla.flash_mla_sparse_fwd(
            own.q,
            keys,
            jnp.concatenate([own.window, shifted(own.entries(width), own.source)], axis=1),
            config.softmax_scale,
            config.head_dim,
            layer.sinks[...],
            config.window + own.visible,
            deterministic=flags.deterministic,
            **options,
        )
        return out, lse

    window = shifted(window_of(own_places, config.window), first)
    out, lse = in_blocks(attend, Queries(q, window, length + first_entry, visible, chosen), width)
    loss = None
    if flags.with_loss:
        loss = jax_mla.indexer_loss(
            index_q,
            index_k,
            weights,
            q,
            keys[length:, None],
            lse,
            softmax_scale=config.softmax_scale,
            axis_name=layout.heads,
            deterministic=flags.deterministic,
            **for_loss,
            implementation=layer.implementation,
        )
    return layer.reduce_groups(out, own_positions), loss


def _entries(
    shards: Shards,
    places: jax.Array,
    positions: jax.Array,
    entries_before: jax.Array,
    compressor: Compressor,
    x: jax.Array,
) -> jax.Array:
    """All entries of the row, in order. Each shard pools the groups that end among its tokens."""
    config, own, projected = compressor.config, len(x), compressor.project(x)
    most, before = -(-own // config.compress_ratio), 0
    groups = Groups.completed_by(_own(shards, places), most, config)
    if shards.axes:
        # Those groups may start on earlier shards.
        before, sent = config.span - 1, min(config.span - 1, own)
        tails = jnp.pad(_gather(shards, projected[own - sent :]), [(before, 0), (0, 0), (0, 0)])
        projected = jnp.concatenate(
            [jax.lax.dynamic_slice_in_dim(tails, shards.rank * sent, before), projected]
        )
    first_tokens = shards.rank * own + groups.tokens[:, -config.compress_ratio]
    members = jnp.where(groups.places < 0, -1, before + groups.tokens)
    (entries,) = jax_mla.finish_projections(
        compressor.entries(projected, members, positions.at[first_tokens].get(mode="clip")),
        implementation="xla",
    )
    if not shards.axes:
        return entries
    counts = jnp.diff(entries_before[::own])
    (in_use,) = jnp.nonzero((jnp.arange(most)[None] < counts[:, None]).ravel(), size=len(counts) * most)
    return _gather(shards, entries)[in_use]
