"""The dense prefill kernels, and the tables that schedule them.

A thread block owns a tile of queries or of keys, and streams tiles of the other side past it.
"""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_mla._core.backward import log2_sum_exp
from jax_mla._core.checks import E4M3
from jax_mla._core.extension import KERNEL_DTYPES, SLAB_COLUMNS, kernels
from jax_mla._core.ffi import Attribute, call_kernel
from jax_mla._core.masks import MaskRule
from jax_mla._core.operands import Results
from jax_mla._prefill.call import BackwardOperands, PrefillOperands, PrefillSettings
from jax_mla._prefill.visibility import MASKED, SKIPPED, Sequences, Span, Tags, classify_tiles

_Side = TypeVar("_Side")
_Shapes = dict[str, jax.ShapeDtypeStruct | None]

MAX_DIM = 256
_VECTOR_BYTES = 16
# On Hopper, a block with fewer keys than this would spend longer adding to dq than a second pass takes.
_FUSING_PAYS_FROM = 128
# Elsewhere, below this mean length, clearing and rounding f32 sums of dq costs more than a second pass.
_ATOMICS_PAY_FROM = 1536


def why_unsupported(operands: PrefillOperands, settings: PrefillSettings) -> str | None:
    dtypes = {operands.q.dtype, operands.k.dtype, operands.v.dtype}
    if len(dtypes) > 1 or not dtypes <= set(map(jnp.dtype, (*KERNEL_DTYPES, E4M3))):
        return f"the kernels take bfloat16 or float16, not {' and '.join(sorted(map(str, dtypes)))}"
    dims = settings.dim, settings.v.width
    step = _VECTOR_BYTES // operands.q.dtype.itemsize
    if any(dim > MAX_DIM or dim % step for dim in dims):
        return (
            f"the prefill kernels take dims that are multiples of {step} up to {MAX_DIM}, "
            f"not {dims[0]}/{dims[1]}"
        )
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def _packed_together(array: jax.Array) -> int:
    """How many of its values the kernels count as one column."""
    return 2 if array.dtype == E4M3 else 1


def can_read_split(nope: jax.Array) -> bool:
    return nope.shape[-1] > 0 and nope.shape[-1] % (SLAB_COLUMNS * _packed_together(nope)) == 0


def _sequence_table(
    own: Span, other: Span, invalid: jax.Array, tokens: tuple[int, int], own_rows: int
) -> jax.Array:
    """The kernels' `Sequence` records, with the batch's rows of tokens laid end to end."""
    row = jnp.arange(len(invalid), dtype=jnp.int32)[:, None]

    def column(values: jax.Array, last: int = 0) -> jax.Array:
        return jnp.pad(values.ravel().astype(jnp.int32), (0, 1), constant_values=last)

    def columns(span: Span, count: int) -> list[jax.Array]:
        return [
            column(span.start + row * count, len(row) * count),
            column(span.length),
            column(span.position),
        ]

    tiles = -(-column(own.length) // own_rows)
    fields = [
        *columns(own, tokens[0]),
        *columns(other, tokens[1]),
        column(invalid),
        jnp.cumsum(tiles) - tiles,
    ]
    return jnp.stack(fields, axis=1)


def _arrange_mask(
    operands: PrefillOperands, rule: MaskRule, owns_queries: bool, tile_rows: tuple[int, int]
) -> dict[str, jax.Array]:
    """The kernels' `MaskWords`, which include the rule and the tags, and the classes of the tiles."""
    batch, (own_rows, other_rows), square = len(operands.q), tile_rows, kernels().prefill_mask_square
    own, other = (operands.q_len, operands.kv_len)[:: 1 if owns_queries else -1]
    own, other = own + -own % square, other + -other % max(square, 4 * other_rows)
    query_tags, key_tags = (jnp.stack(tags, axis=-1) for tags in Tags.given_or_default(operands))
    return call_kernel(
        "jax_mla_arrange_mask",
        {"bits": operands.mask, "query_tags": query_tags, "key_tags": key_tags},
        {
            "mask": jax.ShapeDtypeStruct((batch, other // 64, own // 16, 32), jnp.uint32),
            "classes": jax.ShapeDtypeStruct((batch, own // own_rows, other // other_rows), jnp.uint8),
        },
        {**rule.attributes(), "owns_queries": owns_queries, "own_rows": own_rows, "other_rows": other_rows},
    )


def _tile_rows(operands: PrefillOperands, settings: PrefillSettings, owns_queries: bool) -> tuple[int, int]:
    """Of the own side, and of the other."""
    backward = isinstance(operands, BackwardOperands)
    dims = (dim // _packed_together(operands.q) for dim in (settings.dim, settings.v.width))
    return kernels().prefill_tile_rows(*dims, backward, owns_queries, settings.hopper)


def _own_rule(settings: PrefillSettings, owns_queries: bool) -> MaskRule:
    return settings.rule if owns_queries else settings.rule.transposed()


def _schedule(
    operands: PrefillOperands, settings: PrefillSettings, owns_queries: bool
) -> dict[str, jax.Array]:
    tile_rows = _tile_rows(operands, settings, owns_queries)

    def own_first(of_queries: _Side, of_keys: _Side) -> tuple[_Side, _Side]:
        return (of_queries, of_keys) if owns_queries else (of_keys, of_queries)

    tables = {}
    has_classes = operands.has_tags or operands.mask is not None
    has_whole_rows = operands.cu_seqlens_q is None and operands.query_shard is None
    # Without a table, the kernels take each row of the batch as a sequence.
    if not (has_whole_rows and (has_classes or operands.q_len == operands.kv_len)):
        whole = Sequences.of(operands)
        queries, keys, invalid = whole if has_classes else whole.trimmed(settings.rule)
        tokens = own_first(operands.q_len, operands.kv_len)
        tables["sequences"] = _sequence_table(*own_first(queries, keys), invalid, tokens, tile_rows[0])
    if operands.mask is not None:
        tables |= _arrange_mask(operands, settings.rule, owns_queries, tile_rows)
    elif operands.has_tags:
        own, other = own_first(*Tags.given_or_default(operands))
        classes = classify_tiles(own, other, _own_rule(settings, owns_queries), *tile_rows)
        tables["own_tags"], tables["other_tags"] = jnp.stack(own, axis=-1), jnp.stack(other, axis=-1)
        tables["classes"] = jnp.pad(classes, [(0, 0), (0, 0), (0, -classes.shape[2] % 4)])
    return tables


def _with_turns(classes: jax.Array, query_tiles: int) -> dict[str, jax.Array]:
    """The `Turn` of each tile of keys at each tile of queries. The first visits those that none would."""
    key_tile, query_tile = (jax.lax.broadcasted_iota(jnp.int32, classes.shape, axis) for axis in (1, 2))
    visited = (classes != SKIPPED).astype(jnp.int32)
    earlier, visits = (
        jnp.cumsum(visited, axis=1) - visited,
        visited.sum(axis=1, keepdims=True, dtype=jnp.int32),
    )
    classes = jnp.where((visits == 0) & (key_tile == 0) & (query_tile < query_tiles), MASKED, classes)
    turns = 2 * earlier + (earlier + 1 >= visits).astype(jnp.int32)
    return {"classes": classes, "turns": jnp.where(classes == SKIPPED, -1, turns)}


def _reach(classes: jax.Array, query_rows: int) -> jax.Array:
    """The length of the causal document whose tiles of keys would have as much to do."""
    visits = (classes != SKIPPED).sum(axis=2, dtype=jnp.float32)
    return (1.5 * query_rows * jnp.square(visits).sum() / visits.sum().clip(1)).astype(jnp.int32)[None]


def _needs_isolation(operands: PrefillOperands, settings: PrefillSettings) -> bool:
    """Whether a tile can hold rows of another segment, or rows that take no part."""
    has_gaps = operands.has_tags and not settings.attends_itself
    return has_gaps or operands.q_segments is not None or operands.mask is not None


def _call(
    target: str,
    operands: PrefillOperands,
    settings: PrefillSettings,
    owns_queries: bool,
    more_operands: Mapping[str, jax.Array | None],
    results: _Shapes,
    counters: int = 0,
    **attributes: Attribute,
) -> Results:
    """Returns those of the `results` that are not None."""
    inputs = {name: getattr(operands, name) for name in ("q", "q_rope", "k", "k_rope", "v")}
    attributes |= {
        **_own_rule(settings, owns_queries).attributes(),
        "softmax_scale": settings.scale,
        "hopper": settings.hopper,
        "needs_isolation": _needs_isolation(operands, settings),
    }
    for name, columns in {"q": settings.q, "k": settings.k, "v": settings.v}.items():
        attributes |= {f"{name}_first": columns.first, f"{name}_width": columns.width}
    scratch = jax.ShapeDtypeStruct((kernels().prefill_scratch_words + counters,), jnp.int32)
    outputs = call_kernel(target, {**inputs, **more_operands}, {"scratch": scratch, **results}, attributes)
    return tuple(outputs.values())[1:]


def forward(operands: PrefillOperands, settings: PrefillSettings) -> Results:
    operands = operands if settings.hopper else operands.widened()
    q = operands.q
    results: _Shapes = {"out": jax.ShapeDtypeStruct((*q.shape[:3], settings.v.width), operands.out_dtype)}
    results |= dict.fromkeys(settings.statistics, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32))
    tables = _schedule(operands, settings, owns_queries=True)
    return _call(
        "jax_mla_prefill_forward",
        operands,
        settings,
        True,
        {**tables, "sink": operands.sink, "descales": operands.descales},
        results,
    )


def _takes_two_passes(operands: BackwardOperands, settings: PrefillSettings, in_order: bool) -> bool:
    if settings.hopper:
        return _tile_rows(operands, settings, owns_queries=False)[0] < _FUSING_PAYS_FROM
    return in_order or operands.kv_len < _ATOMICS_PAY_FROM * operands.sequences_in_a_row


def backward(operands: BackwardOperands, settings: PrefillSettings) -> Results:
    q, k, lse, dim = operands.q, operands.k, operands.lse, settings.dim

    def gradient(like: jax.Array, width: int) -> jax.ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct((*like.shape[:3], width), q.dtype) if width else None

    of_queries = {"dq": gradient(q, settings.q.width), "dq_rope": gradient(q, dim - settings.q.width)}
    of_keys = {
        "dk": gradient(k, settings.k.width),
        "dk_rope": gradient(k, dim - settings.k.width),
        "dv": gradient(k, settings.v.width),
    }
    rows: dict[str, jax.Array | None] = {
        "d_out": operands.d_out,
        "log2_sum_exp": jnp.where(lse == -jnp.inf, 0, log2_sum_exp(lse)),
        "delta": operands.delta,
    }

    # Another segment's NaN makes a pass run again, which must not change any bits.
    in_order = settings.deterministic or operands.q_segments is not None

    def run_pass(
        owns_queries: bool, tables: dict[str, jax.Array], results: _Shapes, counters: int = 0
    ) -> Results:
        target, more = "jax_mla_prefill_backward", {**tables, **rows}
        return _call(
            target, operands, settings, owns_queries, more, results, counters, deterministic=in_order
        )

    tables = _schedule(operands, settings, owns_queries=False)
    if _takes_two_passes(operands, settings, in_order):
        dq = run_pass(True, _schedule(operands, settings, owns_queries=True), of_queries)
        return *dq, *run_pass(False, tables, of_keys)
    batch, tokens, heads, _ = q.shape
    key_rows, query_rows = _tile_rows(operands, settings, owns_queries=False)
    if settings.hopper and "classes" in tables:
        tables["reach"] = _reach(tables["classes"], query_rows)
        tables |= _with_turns(tables["classes"], -(-tokens // query_rows))
    if settings.hopper and operands.kv_len <= key_rows:
        return run_pass(False, tables, of_queries | of_keys)
    sequences = batch * operands.sequences_in_a_row
    per_head = kernels().prefill_sum_shape(dim, settings.v.width, batch * tokens, sequences)
    sums = jax.ShapeDtypeStruct((heads, *per_head), jnp.float32)
    # For two launches and two warpgroups.
    counters = 4 * heads * per_head[0] if settings.hopper else 0
    return run_pass(False, tables, of_queries | of_keys | {"dq_sums": sums}, counters)[:-1]
