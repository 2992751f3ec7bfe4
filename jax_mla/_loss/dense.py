"""Takes the queries in blocks against all keys, so that memory stays linear in the length."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._core.blocks import map_blocks, scan_blocks
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Operands, Results
from jax_mla._core.softmax import accumulator_dtype
from jax_mla._loss import xla
from jax_mla._loss.call import Attention, AttentionAndIndexer, Indexer, LossSettings, ScoredAttention

BLOCK_VALUES = 2**27
"""In f32, for a block's pairs of queries and keys."""
FEWEST_QUERIES = 256
"""A smaller block would leave much of a GPU idle."""


def _per_query(operands: Operands) -> dict[str, jax.Array]:
    axes = operands.declared_axes()
    return {name: array for name, array in operands.arrays().items() if "q_len" in axes[name]}


def _block_size(k: jax.Array, values_per_pair: int) -> int:
    return max(BLOCK_VALUES // (values_per_pair * len(k) * k.shape[1]) // FEWEST_QUERIES, 1) * FEWEST_QUERIES


def chosen_probabilities(module: Any, operands: Attention, settings: LossSettings) -> Results:
    """`module` is the back end's."""

    def of_block(per_query: dict[str, jax.Array]) -> Results:
        sums = vary_like(module.probabilities(operands.replace(**per_query), settings.scale), operands)
        return (xla.gather(sums, per_query["indices"]),)

    return map_blocks(of_block, _per_query(operands), _block_size(operands.k, 1), axis=1)


def over_chosen_keys(module: Any, operands: ScoredAttention, settings: LossSettings) -> Results:
    """The losses and `d_scores`, where one device has all heads."""

    def of_block(per_query: dict[str, jax.Array]) -> Results:
        own = operands.replace(**per_query)
        sums = vary_like(module.probabilities(own, settings.scale), own)
        return tuple(vary_like(result, own) for result in module.over_indices(own, sums))

    return map_blocks(of_block, _per_query(operands), _block_size(operands.k, 1), axis=1)


def gradients(module: Any, own: Indexer, settings: LossSettings) -> Results:
    # A zero gradient would not keep a key's NaN from the queries that do not see it.
    own = own.replace(index_k=jnp.where(jnp.isfinite(own.index_k), own.index_k, 0))
    return tuple(vary_like(result, own) for result in module.gradients(own, settings))


def over_visible_keys(module: Any, operands: AttentionAndIndexer, settings: LossSettings) -> Results:
    """The losses, or given `d_losses`, the gradients. Each shard of the heads returns a term of them."""
    is_backward = operands.d_losses is not None

    def step(dk: Any, per_query: dict[str, jax.Array], counts: jax.Array) -> tuple[Any, Results]:
        block = operands.replace(**per_query)
        block = block.replace(ends=jnp.where(counts[None], block.ends, block.starts))
        share = Share(settings.head_axes, len(counts))
        targets = share.of_sum(vary_like(module.probabilities(block, settings.scale), block))
        own = Indexer(
            index_k=block.index_k,
            starts=block.starts,
            ends=block.ends,
            index_q=block.index_q,
            weights=block.weights,
            d_losses=block.d_losses,
        )
        own = share.of_indexer(own)
        losses, d_scores = module.over_intervals(own, targets)
        if not is_backward:
            return None, (share.among_zeros(vary_like(losses, own)),)
        dq, own_dk, d_weights = gradients(module, own.replace(d_scores=vary_like(d_scores, own)), settings)
        return dk + own_dk, (share.among_zeros(dq), share.among_zeros(d_weights))

    k = operands.index_k
    dk = vary_like(jnp.zeros(k.shape, accumulator_dtype(operands.index_q, k)), k) if is_backward else None
    dk, results = scan_blocks(step, dk, _per_query(operands), _block_size(k, 2), axis=1)
    return (results[0], dk.astype(k.dtype), results[1]) if is_backward else results


class Share:
    """Shards of the attention's heads all hold the whole indexer, so they divide its queries."""

    def __init__(self, axes: tuple[str, ...], queries: int):
        self.axes, self.queries = axes, queries
        self.shards = jax.lax.axis_size(axes) if axes else 1
        self.size = -(-queries // self.shards)

    def _padded(self, array: jax.Array, queries: int) -> jax.Array:
        return jnp.pad(array, [(0, 0), (0, queries - array.shape[1])] + [(0, 0)] * (array.ndim - 2))

    def of(self, array: jax.Array) -> jax.Array:
        if not self.axes:
            return array
        first = jax.lax.axis_index(self.axes) * self.size
        return jax.lax.dynamic_slice_in_dim(self._padded(array, self.shards * self.size), first, self.size, 1)

    def of_indexer(self, whole: Indexer) -> Indexer:
        """Queries that only fill up a share have an empty interval, and no indices."""
        own = whole.replace(**jax.tree.map(self.of, _per_query(whole)))
        if own.indices is None or self.shards * self.size == self.queries:
            return own
        return own.replace(indices=jnp.where((own.starts < own.ends)[..., None], own.indices, -1))

    def of_sum(self, term: jax.Array) -> jax.Array:
        if not self.axes:
            return term
        padded = self._padded(term, self.shards * self.size)
        return jax.lax.psum_scatter(padded, self.axes, scatter_dimension=1, tiled=True)

    def among_zeros(self, own: jax.Array) -> jax.Array:
        if not self.axes:
            return own
        first = jax.lax.axis_index(self.axes) * self.size
        return jnp.roll(self._padded(own, self.shards * self.size), first, axis=1)[:, : self.queries]
