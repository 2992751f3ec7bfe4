"""From a step's new tokens to their queries and cache rows: two products, and a kernel after each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._cache import LayerCache
from jax_mla.nnx._products import finish, for_fused_steps, norm_of, products
from jax_mla.nnx._projections import WEIGHT_AXES, Places, Projections
from jax_mla.nnx._sharding import Layout


class Queries(NamedTuple):
    absorbed: tuple[jax.Array, jax.Array]
    for_indexer: tuple[jax.Array, jax.Array] | None = None
    """Its queries and their heads' weights, up to a positive factor."""


class Compressed(NamedTuple):
    cache: LayerCache
    q_latent: jax.Array
    index_weights: jax.Array | None


class NewTokens(NamedTuple):
    """All arrays lead with `tokens`. XLA computes the places and slots once for all layers."""

    x: jax.Array
    places: Places
    slots: jax.Array
    kv_scale: Any

    def compress(self, layer: Projections, cache: LayerCache) -> Compressed:
        """Writes the rows and the indexer's keys."""
        modules = {"q": layer.q_down} if layer.q_down else {}
        modules["rows"] = layer.kv_down
        if indexer := layer.indexer:
            modules |= {"keys": indexer.key, "weights": indexer.head_weights}
        down = products(layer, self.x, modules)
        write = functools.partial(jax_mla.Projection, slot_mapping=self.slots, dtype=layer.dtype)
        steps = {
            "rows": write(
                _split_row(layer, down["rows"]),
                _kv_norm(layer),
                _rotation(layer, self.places),
                k_cache=cache.rows,
                kv_format=cache.kv_format,
                scale=self.kv_scale,
            )
        }
        if layer.q_down:
            steps["q"] = jax_mla.Projection(down["q"], norm_of(layer.q_norm), dtype=layer.dtype)
        if indexer:
            steps["weights"] = jax_mla.Projection(down["weights"], dtype=jnp.float32)
            rotation = _rotation(layer, self.places, for_indexer=True)
            steps["keys"] = write(down["keys"], norm_of(indexer.key_norm), rotation, k_cache=cache.index_keys)
        done = finish(layer, steps, layer.k_up)
        q_latent = done.get("q", self.x.astype(layer.dtype))
        return Compressed(type(cache)(done["rows"], done.get("keys")), q_latent, done.get("weights"))

    def for_decode(
        self, layer: Projections, cache: LayerCache, chooses: bool, layout: Layout
    ) -> tuple[LayerCache, Queries]:
        """`chooses` says whether the indexer will."""
        if not (layer.q_down or layer.config.query_scaling):
            modules = {"nope": layer.q_nope, "rope": layer.q_rope, "rows": layer.kv_down}
            direct = products(layer, self.x, modules, by_head=True)
            q, rows = jax_mla.concat_and_cache_mla_rope_fused(
                (direct["nope"], direct["rope"]),
                *_split_row(layer, direct["rows"]),
                cache.rows,
                self.slots,
                _rotation(layer, self.places),
                kv_norm=_kv_norm(layer),
                k_up=layer.k_up.kernel[...],
                kv_format=cache.kv_format,
                scale=self.kv_scale,
                dtype=layer.dtype,
                implementation=for_fused_steps(layer),
            )
            return type(cache)(rows, None), Queries(q)

        cache, q_latent, weights = self.compress(layer, cache)
        expand = functools.partial(_queries, with_index=chooses and weights is not None)
        nope, rope, index = _on_each_shard(expand, layer, layout)(layer, q_latent, self.places)
        return cache, Queries((nope, rope), None if weights is None or index is None else (index, weights))


def _rotation(layer: Projections, places: Places, for_indexer: bool = False) -> jax_mla.Rotation | None:
    config = layer.config
    if not (rope := config.rope()):
        return None
    interleaved = (config.indexer if for_indexer and config.indexer else config).rope_interleaved
    pairing: Any = "deinterleaved" if interleaved else "halves"
    return jax_mla.Rotation(*rope.cos_sin(*places), pairing, leading=for_indexer)


def _kv_norm(layer: Projections) -> jax_mla.Norm:
    return norm_of(layer.kv_norm, layer.config.latent_gain(layer.config.kv_rank))


def _split_row(layer: Projections, row: Any) -> tuple[jax_mla.Columns, jax_mla.Columns]:
    product, start = (row.product, row.start) if isinstance(row, jax_mla.Columns) else (row, 0)
    rank, rope_dim = layer.config.kv_rank, layer.config.rope_dim
    return jax_mla.Columns(product, start, (rank,)), jax_mla.Columns(product, start + rank, (rope_dim,))


def _queries(
    layer: Projections, q_latent: jax.Array, places: Places, with_index: bool
) -> tuple[Any, Any, Any]:
    """Both parts of the absorbed queries, and the indexer's."""
    multiply = functools.partial(products, layer, by_head=True)
    modules = {"nope": layer.q_nope, "rope": layer.q_rope}
    for_indexer = {"index": layer.indexer.query} if with_index and layer.indexer else {}
    if layer.config.query_scaling:
        up = multiply(layer.scaled(q_latent, places), modules)
        up |= {name: module(q_latent) for name, module in for_indexer.items()}
    else:
        up = multiply(q_latent, modules | for_indexer)
    step = functools.partial(jax_mla.Projection, dtype=layer.dtype)
    steps = {
        "nope": step(up["nope"], k_up=layer.k_up.kernel[...]),
        "rope": step(up["rope"], rotation=_rotation(layer, places)),
    }
    if for_indexer:
        steps["index"] = step(up["index"], rotation=_rotation(layer, places, for_indexer=True))
    done = finish(layer, steps, layer.v_up)
    return done["nope"], done["rope"], done.get("index")


def _on_each_shard(queries: Callable[..., Any], layer: Projections, layout: Layout) -> Callable[..., Any]:
    """Where it is known what every mesh axis divides, a shard joins its own parts of the matrices."""
    mesh, named = layout.mesh, jax.tree.leaves(layer.mesh_axes.heads)
    if mesh.empty or mesh.manual_axes or any(mesh.shape[a] > 1 and a not in named for a in mesh.auto_axes):
        return queries
    layout = layout._replace(heads=layout.heads + tuple(axis for axis in named if axis in mesh.auto_axes))
    tokens, by_head = layout.spec("batch"), layout.spec("batch", "heads")
    on_shards = jax.shard_map(
        queries,
        mesh=mesh,
        in_specs=(layout.weight_specs(layer, WEIGHT_AXES), tokens, tokens),
        out_specs=(by_head, by_head, tokens),
        check_vma=False,  # The indexer's queries are cut from a product that differs between shards.
    )
    return lambda layer, *of_tokens: on_shards(layer, *layout.reshard(of_tokens, tokens))
