"""The top-k and the indexer as operations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._backend import Backend, on_backend, require_platform
from jax_mla._cuda import indexer as cuda
from jax_mla._page_shards import OwnPages, PageShard
from jax_mla._settings import IndexerSettings
from jax_mla._transforms import Axes, MeshAxes, Operands, distribute, fold_vmap, vary_like, vary_together
from jax_mla._xla import indexer as xla
from jax_mla._xla.rows import map_chunks

_SCRATCH_SCORES = 2**27 + 2**23  # A little over 512 MiB, so that padding does not split 4,096 by 32,768.


def _top_k(operands: Operands, k: int, backend: Backend) -> jax.Array:
    """Of `scores [rows, width]`."""
    axes = Axes({"scores": "batch _", "starts": "batch", "ends": "batch"}, ("batch _",))

    def nothing_or(module: Any, operands: Operands) -> tuple[jax.Array, ...]:
        if operands["scores"].size == 0 or k == 0:
            return (jnp.full((len(operands["scores"]), k), -1, jnp.int32),)
        return module.top_k(operands, k)

    return on_backend(backend, *(fold_vmap(functools.partial(nothing_or, m), axes) for m in (cuda, xla)))(
        operands
    )[0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def top_k(operands: Operands, k: int, backend: Backend) -> jax.Array:
    labels = " ".join(f"rows{axis}" for axis in range(operands["scores"].ndim - 1))
    axes = Axes({"scores": f"{labels} _", "starts": labels, "ends": labels}, (f"{labels} _",))

    def on_shard(operands: Operands, _: MeshAxes) -> tuple[jax.Array]:
        leading = operands["scores"].shape[:-1]
        rows = {name: x.reshape(math.prod(leading), *x.shape[len(leading) :]) for name, x in operands.items()}
        return (_top_k(rows, k, backend).reshape(*leading, k),)

    operands = jax.lax.stop_gradient(operands | {"scores": require_platform(backend, operands["scores"])})
    return distribute(on_shard, axes, (k, backend))(vary_together(operands))[0]


def key_limit(operands: Operands) -> int:
    """The most keys that a query can have."""
    keys = operands["keys"]
    return operands["table"].shape[1] * keys.shape[1] if "table" in operands else len(keys)


def _choose_keys(operands: Operands, settings: IndexerSettings, backend: Backend) -> tuple[jax.Array, ...]:
    """For a flat list of tokens, returns the best positions and their scores."""
    per_token = {"q": "batch _ _", "weights": "batch _", "sources": "batch", "ends": "batch"}
    axes = Axes(
        per_token | {"keys": "_", "table": "_", "scales": "_"},
        ("batch _", "batch _"),
        pools={"keys": "table", "table": "sources"}
        if "table" in operands
        else {"keys": "sources", "scales": "sources"},
    )
    # Taken before vmap lays packed keys end to end.
    width, k = key_limit(operands), settings.topk

    def choose(module: Any, operands: Operands) -> tuple[jax.Array, ...]:
        shape = (len(operands["q"]), k)
        if 0 in (*shape, width, len(operands["keys"]), len(operands.get("table", [0]))):
            return jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32)

        def of_chunk(own: Operands) -> tuple[jax.Array, ...]:
            scores = vary_like(module.scores(operands | own, settings, width), own["q"])
            positions = vary_like(module.top_k({"scores": scores, "ends": own["ends"]}, k)[0], own["q"])
            if not settings.wants_scores:
                return positions, scores[:, :0]
            return positions, jnp.take_along_axis(scores, positions, axis=1, mode="clip")

        # A chunk's copy of its queries counts too.
        per_row = width + math.prod(operands["q"].shape[1:]) // 4
        return map_chunks(of_chunk, {name: operands[name] for name in per_token}, _SCRATCH_SCORES // per_row)

    return on_backend(backend, *(fold_vmap(functools.partial(choose, m), axes) for m in (cuda, xla)))(
        operands
    )


def _choose_across_pages(
    operands: Operands, settings: IndexerSettings, backend: Backend, mesh_axes: tuple[str, ...]
) -> jax.Array:
    """Each device chooses among the keys that it holds, and all choose among those."""
    pages = OwnPages.of(PageShard.along(mesh_axes), operands["table"], operands["keys"])
    sources = operands["sources"]
    own = operands | {"table": pages.table, "ends": pages.keys_before(sources, operands["ends"])}
    positions, scores = _choose_keys(own, settings._replace(wants_scores=True), backend)
    absent = jnp.iinfo(jnp.int32).max
    positions = jnp.where(positions < 0, absent, pages.position_of(sources[:, None], positions))

    def from_all(part: jax.Array) -> jax.Array:
        return jax.lax.all_gather(part, mesh_axes, axis=1, tiled=True)

    positions, scores = jax.lax.sort_key_val(from_all(positions), from_all(scores))
    chosen = _top_k(
        {"scores": scores, "ends": (positions != absent).sum(axis=1, dtype=jnp.int32)}, settings.topk, backend
    )
    return jnp.where(chosen < 0, -1, jnp.take_along_axis(positions, chosen, axis=1, mode="clip"))


def choose_keys(operands: Operands, settings: IndexerSettings, backend: Backend) -> jax.Array:
    """`q` is `[rows, q_len, heads, dim]`, `ends` `[rows, q_len]`. Without `sources`, each row has a table."""
    paged = "table" in operands
    axes = Axes(
        {
            "q": "batch token _ _",
            "weights": "batch token _",
            "ends": "batch token",
            "sources": "batch",
            "table": "_ _" if "sources" in operands else "batch _",
            "keys": "pages _ _ _" if paged else "_ _",
            "scales": "_",
        },
        ("batch token _",),
        anchored=frozenset({"pages"}),
    )

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        rows, q_len = operands["ends"].shape
        sources = operands.get("sources", vary_like(jnp.arange(rows, dtype=jnp.int32), operands["q"]))
        flat = operands | {name: jax.lax.collapse(operands[name], 0, 2) for name in ("q", "weights", "ends")}
        flat["sources"] = jnp.repeat(sources, q_len)
        if "pages" in mesh_axes and operands["table"].size:
            positions = _choose_across_pages(flat, settings, backend, mesh_axes["pages"])
        else:
            positions, _ = _choose_keys(flat, settings, backend)
        return (positions.reshape(rows, q_len, settings.topk),)

    operands = jax.lax.stop_gradient(operands | {"q": require_platform(backend, operands["q"])})
    return distribute(on_shard, axes, (settings, backend))(vary_together(operands))[0]
