"""Turns decode on a whole cache into decode on a shard of its pages."""

import jax
import jax.numpy as jnp

from jax_mla._cache.shards import OwnPages, PageShard
from jax_mla._core.layout import MeshAxes
from jax_mla._core.masks import MaskRule
from jax_mla._decode.call import DenseOperands, SparseOperands
from jax_mla._decode.visibility import Visibility


def own_keys(operands: DenseOperands, shard: PageShard, rule: MaskRule) -> DenseOperands:
    """Leaves out the other shards' keys, and says in `bounds` what each query sees of the rest."""
    capacity, lengths = operands.capacity, operands.lengths
    if capacity == 0:
        return operands
    pages, rows = OwnPages.of(shard, operands.table, operands.cache), Visibility.of(operands, rule)
    is_valid = (lengths >= 0) & (lengths <= capacity)
    own = operands.replace(
        table=pages.table,
        lengths=jnp.where(is_valid, pages.keys_before(jnp.arange(len(lengths)), lengths), -1),
        starts=None,
        bounds=pages.keys_before(
            rows.request[:, None, None], jnp.stack([rows.masks.begin, rows.masks.end], -1)
        ),
    )
    if operands.prefix is not None:
        longest = jnp.where(is_valid, lengths, 0).argmax()
        own = own.replace(prefix=pages.keys_before(longest, operands.prefix.clip(0, capacity)))
    if operands.tree is not None:
        # The tree is over the last keys, which are now other ones.
        first = pages.keys_before(rows.request, rows.length) - (rows.length - rows.first_new_key)
        keys = first[:, None] + jnp.arange(operands.tree.shape[2], dtype=jnp.int32)[None]
        own = own.replace(
            tree=rows.tree_allows(pages.position_of(rows.request[:, None], keys), operands.tree)
        )
    return own


def own_indices(operands: SparseOperands, mesh_axes: MeshAxes, across: tuple[str, ...]) -> SparseOperands:
    """Skips the other shards' slots. `across` are the mesh axes that divide either cache."""

    def own(indices: jax.Array, cache: jax.Array, label: str) -> jax.Array:
        own_axes = mesh_axes.get(label, ())
        # Where only the other cache is divided, the first of this one's copies counts.
        copy = PageShard.along(tuple(axis for axis in across if axis not in own_axes)).rank
        return jnp.where(copy == 0, PageShard.along(own_axes).own_slots(indices, cache), -1)

    operands = operands.replace(indices=own(operands.indices, operands.cache, "pages"))
    if operands.extra_indices is None or operands.extra_cache is None:
        return operands
    return operands.replace(extra_indices=own(operands.extra_indices, operands.extra_cache, "extra_pages"))
