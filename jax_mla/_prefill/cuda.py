"""The dense prefill kernels, and the tables that schedule them.

A thread block owns a tile of queries or of keys, and streams tiles of the other side past it.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_mla._core.backward import log2_sum_exp
from jax_mla._core.extension import KERNEL_DTYPES, SLAB_COLUMNS, kernels
from jax_mla._core.ffi import Attribute, call_kernel
from jax_mla._core.masks import MaskRule
from jax_mla._core.operands import Results
from jax_mla._prefill.call import BackwardOperands, PrefillOperands, PrefillSettings
from jax_mla._prefill.visibility import Sequences, Span, Tags, classify_tiles, pair_mask

_Side = TypeVar("_Side")
_Operands = TypeVar("_Operands", bound=PrefillOperands)
_Shapes = dict[str, jax.ShapeDtypeStruct | None]

MAX_DIM = 256
# Below this mean length, clearing and rounding f32 sums of dq costs more than a second pass.
_ATOMICS_PAY_FROM = 1536


def why_unsupported(operands: PrefillOperands, settings: PrefillSettings) -> str | None:
    dtypes = {operands.q.dtype, operands.k.dtype, operands.v.dtype}
    if len(dtypes) > 1 or not dtypes <= set(map(jnp.dtype, KERNEL_DTYPES)):
        return f"the kernels take bfloat16 or float16, not {' and '.join(sorted(map(str, dtypes)))}"
    dims = settings.dim, settings.v.width
    if any(dim > MAX_DIM or dim % 8 for dim in dims):
        return (
            f"the prefill kernels take dims that are multiples of 8 up to {MAX_DIM}, not {dims[0]}/{dims[1]}"
        )
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def can_read_split(nope: jax.Array) -> bool:
    return nope.shape[-1] > 0 and nope.shape[-1] % SLAB_COLUMNS == 0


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


class _Schedule(NamedTuple):
    tables: dict[str, jax.Array]
    rule: MaskRule
    """By which the owned side sees the other."""


def _schedule(operands: PrefillOperands, settings: PrefillSettings, owns_queries: bool) -> _Schedule:
    backward = isinstance(operands, BackwardOperands)
    own_rows, other_rows = kernels().prefill_tile_rows(
        settings.dim, settings.v.width, backward, settings.hopper
    )
    rule = settings.rule if owns_queries else settings.rule.transposed()

    def own_first(of_queries: _Side, of_keys: _Side) -> tuple[_Side, _Side]:
        return (of_queries, of_keys) if owns_queries else (of_keys, of_queries)

    whole = Sequences.of(operands)
    queries, keys, invalid = whole if operands.has_tags else whole.trimmed(settings.rule)
    tokens = own_first(operands.q_len, operands.kv_len)
    tables = {"sequences": _sequence_table(*own_first(queries, keys), invalid, tokens, own_rows)}
    if operands.has_tags:
        own, other = own_first(*Tags.given_or_default(operands))
        classes = classify_tiles(own, other, rule, own_rows, other_rows)
        tables["own_tags"], tables["other_tags"] = jnp.stack(own, axis=-1), jnp.stack(other, axis=-1)
        tables["classes"] = jnp.pad(classes, [(0, 0), (0, 0), (0, -classes.shape[2] % 4)])
    return _Schedule(tables, rule)


def _call(
    target: str,
    operands: PrefillOperands,
    settings: PrefillSettings,
    owns_queries: bool,
    more_operands: dict[str, jax.Array | None],
    results: _Shapes,
) -> Results:
    """Returns those of the `results` that are not None."""
    tables, rule = _schedule(operands, settings, owns_queries)
    inputs = {name: getattr(operands, name) for name in ("q", "q_rope", "k", "k_rope", "v")}
    attributes: dict[str, Attribute] = {
        **rule.attributes(),
        "softmax_scale": settings.scale,
        "hopper": settings.hopper,
        "has_segments": operands.q_segments is not None,
    }
    for name, columns in {"q": settings.q, "k": settings.k, "v": settings.v}.items():
        attributes |= {f"{name}_first": columns.first, f"{name}_width": columns.width}
    scratch = jax.ShapeDtypeStruct((kernels().prefill_scratch_words,), jnp.int32)
    outputs = call_kernel(
        target, inputs | tables | more_operands, {"scratch": scratch, **results}, attributes
    )
    return tuple(outputs.values())[1:]


def _zero_where(operands: _Operands, unused: jax.Array, *names: str) -> _Operands:
    arrays = operands.arrays()
    return operands.replace(**{n: jnp.where(unused[..., None], 0, arrays[n]) for n in names if n in arrays})


def _without_unused_tokens(operands: _Operands, settings: PrefillSettings) -> _Operands:
    """A weight of zero does not hide a NaN, and tags can leave a token out in the middle of a tile."""
    if not operands.has_tags or settings.attends_itself:
        return operands
    unseen = ~pair_mask(*Tags.given_or_default(operands), settings.rule).any(axis=1)[..., None]
    if not isinstance(operands, BackwardOperands):
        return _zero_where(operands, unseen, "v")
    blind = operands.lse == -jnp.inf
    return _zero_where(_zero_where(operands, unseen, "k", "k_rope", "v"), blind, "q", "q_rope", "d_out")


def forward(operands: PrefillOperands, settings: PrefillSettings) -> Results:
    q = operands.q
    results: _Shapes = {"out": jax.ShapeDtypeStruct((*q.shape[:3], settings.v.width), q.dtype)}
    results |= dict.fromkeys(settings.statistics, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32))
    operands = _without_unused_tokens(operands, settings)
    return _call("jax_mla_prefill_forward", operands, settings, True, {"sink": operands.sink}, results)


def backward(operands: BackwardOperands, settings: PrefillSettings) -> Results:
    operands = _without_unused_tokens(operands, settings)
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

    def run_pass(results: _Shapes, owns_queries: bool) -> Results:
        return _call("jax_mla_prefill_backward", operands, settings, owns_queries, rows, results)

    sequences = operands.sequences_in_a_row
    # Only the two passes keep a NaN within its segment. Segments are mostly short documents anyway.
    has_segments = operands.q_segments is not None
    if settings.deterministic or has_segments or operands.kv_len < _ATOMICS_PAY_FROM * sequences:
        return *run_pass(of_queries, owns_queries=True), *run_pass(of_keys, owns_queries=False)
    batch, tokens, heads, _ = q.shape
    per_head = kernels().prefill_sum_shape(dim, settings.v.width, batch * tokens, batch * sequences)
    sums = jax.ShapeDtypeStruct((heads, *per_head), jnp.float32)
    return run_pass(of_queries | of_keys | {"dq_sums": sums}, owns_queries=False)[:-1]
