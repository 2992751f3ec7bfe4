"""One step on a cache: writes the new tokens and the entries that they complete, and attends."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._products import at_least_two, finish, norm_of, products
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
    cos, sin = config.rope.cos_sin(step.positions)
    rotation = jax_mla.Rotation(cos, sin)

    # In the ring, the end of a long chunk replaces rows that its start needs. Those are read first.
    is_long = longest_chunk + config.lookback - 1 > step.ring_rows
    new = _first_stage(layer, x, rotation, None if is_long else cache, step)
    up = products(
        layer,
        new["q"],
        {"q": layer.q_up} | ({"index": layer.indexer.query} if layer.indexer else {}),
        by_head=True,
    )
    norms = {"q": norm_of(layer.head_norm), "index": None}
    steps = {name: jax_mla.Projection(up[name], norms[name], rotation, dtype=layer.dtype) for name in up}
    done = finish(layer, steps | _completed_entries(layer, step, cache, new, is_long))
    queries = {name: done.pop(name) for name in up}
    cache = dataclasses.replace(cache, **done)

    rings: Any = {name: new[name] for name in ("window", *_compressors(layer))}
    if is_long:
        keys, window = _window_in_scratch(step, cache, new["window"], config.window)
        cache, keys = jax.lax.optimization_barrier((cache, keys))  # So that the writes are in place.
        writes = {name: _into_ring(jax_mla.Projection(new[name]), cache, name, step) for name in rings}
        rings = finish(layer, writes)
    else:
        keys, window = new["window"], step.ring_slots(step.request, window_of(step.positions, config.window))
    cache = dataclasses.replace(cache, **rings)

    visible, chosen, entries = visible_entries(step.positions, config), None, cache.entries
    width = 0 if entries is None else block_table.shape[1] * entries.shape[1]
    if layer.indexer and cache.index_keys is not None:
        _, chosen = jax_mla.lightning_indexer(
            queries["index"],
            cache.index_keys,
            new["weights"],
            min(layer.indexer.sizes.topk, width),
            cu_seqlens_q=requests.boundaries,
            block_table=block_table,
            cache_seqlens=requests.lengths // config.compress_ratio,
            causal=False,
            ends=visible,
            return_slots=True,
            implementation=layer.implementation,
        )

    def attend(own: Queries) -> tuple[jax.Array]:
        compressed: dict[str, Any] = {}
        if width and entries is not None:
            slots = own.entries(width)
            if own.chosen is None:
                slots = slots_of(block_table, entries.shape[1], own.source, slots)
            compressed = {
                "extra_k_cache": entries,
                "extra_indices_in_kvcache": slots[:, None],
                "extra_topk_length": own.visible,
                "extra_kv_format": kv_format,
            }
        out, _ = jax_mla.flash_mla_with_kvcache(
            own.q[:, None],
            keys,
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

    (out,) = in_blocks(attend, Queries(queries["q"], window, step.request, visible, chosen), width)
    # The values are rotated too, and are turned back. This also gives a wrong request its NaN.
    back = jax_mla.Rotation(jnp.where(step.invalid[:, None], jnp.nan, cos), -sin)
    out = finish(layer, {"out": jax_mla.Projection(out, None, back)}, layer.output_down)["out"]
    return layer.output(layer.by_group(at_least_two(out)))[: len(x)].reshape(shape), cache


def _compressors(layer: "DeepseekV4Attention") -> dict[str, Compressor]:
    """By the cache's name for their state."""
    both = {"entry_state": layer.compressor, "index_state": layer.indexer and layer.indexer.compressor}
    return {name: compressor for name, compressor in both.items() if compressor}


def _into_ring(rows: jax_mla.Projection, cache: DeepseekV4Cache, name: str, step: Step) -> jax_mla.Projection:
    kv_format = cache.kv_format if name == "window" else None
    return dataclasses.replace(
        rows, k_cache=getattr(cache, name), slot_mapping=step.new_slots(), kv_format=kv_format
    )


def _first_stage(
    layer: "DeepseekV4Attention",
    x: jax.Array,
    rotation: jax_mla.Rotation,
    cache: DeepseekV4Cache | None,
    step: Step,
) -> dict[str, jax.Array]:
    """All that comes from `x` directly. Given a cache, the rings that hold the new rows stand for those."""
    modules = {"q": layer.q_down, "window": layer.kv_down}
    for name, compressor in _compressors(layer).items():
        modules |= {name: compressor.values, f"{name} gates": compressor.gates}
    if layer.indexer:
        modules["weights"] = layer.indexer.head_weights
    down = products(layer, x, modules)
    steps = {
        "window": jax_mla.Projection(down["window"], norm_of(layer.kv_norm), rotation, dtype=layer.dtype)
    }
    for name in _compressors(layer):
        steps[name] = jax_mla.Projection((down[name], down[f"{name} gates"]), dtype=jnp.float32)
    if cache is not None:
        steps = {name: _into_ring(rows, cache, name, step) for name, rows in steps.items()}
    steps["q"] = jax_mla.Projection(down["q"], norm_of(layer.q_norm), dtype=layer.dtype)
    if layer.indexer:  # A positive factor on its weights would not change the indexer's choice.
        steps["weights"] = jax_mla.Projection(down["weights"], dtype=jnp.float32)
    return finish(layer, steps, layer.q_up)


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


def _completed_entries(
    layer: "DeepseekV4Attention", step: Step, cache: DeepseekV4Cache, new: dict[str, jax.Array], is_long: bool
) -> dict[str, jax_mla.Projection]:
    """By their pools' names, the entries and the indexer's keys that the new tokens complete."""
    config, tokens, ratio = layer.config, len(step.positions), layer.config.compress_ratio
    if not ratio:
        return {}
    batch = len(step.lengths)
    groups = Groups.completed_by(step.positions, min(tokens, (tokens + batch * (ratio - 1)) // ratio), config)
    request = step.request.at[groups.tokens[:, -1]].get(mode="clip")
    slots = slots_of(step.block_table, step.page_size // ratio, request, groups.places[:, -1:] // ratio)[:, 0]
    states = {name: jax.lax.collapse(new[name], 0, -2) for name in _compressors(layer)}
    members = step.ring_slots(request, groups.places)
    if is_long:
        # The ring lacks the new tokens, so they are joined by each request's last old ones.
        last_old = step.ring_slots(jnp.arange(batch, dtype=jnp.int32), window_of(step.past - 1, config.span))
        for name, projected in states.items():
            old = jax.lax.collapse(getattr(cache, name), 0, 2).at[last_old.ravel()].get(mode="clip")
            states[name] = jnp.concatenate([projected, old])
        age = step.past[request, None] - groups.places
        members = jnp.where(age > 0, tokens + (request[:, None] + 1) * config.span - age, groups.tokens)
        members = jnp.where(groups.places < 0, -1, members)
    return {
        pool: dataclasses.replace(
            compressor.entries(states[name], members, groups.places[:, -ratio]),
            k_cache=getattr(cache, pool),
            slot_mapping=slots,
            kv_format=cache.kv_format if pool == "entries" else None,
        )
        for (name, compressor), pool in zip(
            _compressors(layer).items(), ("entries", "index_keys"), strict=False
        )
    }
