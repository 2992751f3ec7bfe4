"""The dense prefill kernels, and the tables that schedule them."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, SLAB_COLUMNS, absent, kernels
from jax_mla._masks import MaskRule, Sequences, Span, Tags, classify_tiles, pair_mask
from jax_mla._settings import PrefillSettings
from jax_mla._transforms import Operands

_Side = TypeVar("_Side")

_MAX_DIM = 256
_TAG_OPERANDS = frozenset({"q_segments", "kv_segments", "q_positions", "kv_positions"})
# Below this mean length, clearing and rounding f32 sums of dq costs more than a second pass.
_ATOMICS_PAY_FROM = 1536


def why_unsupported(operands: Operands, settings: PrefillSettings) -> str | None:
    dtypes = {operands[view.operand].dtype for view in (settings.q, settings.k, settings.v)}
    if len(dtypes) > 1 or not dtypes <= set(map(jnp.dtype, KERNEL_DTYPES)):
        return f"the kernels take bfloat16 or float16, not {' and '.join(sorted(map(str, dtypes)))}"
    dims = settings.q.dim(operands), settings.v.width
    if any(dim > _MAX_DIM or dim % 8 for dim in dims):
        return (
            f"the prefill kernels take dims that are multiples of 8 up to {_MAX_DIM}, not {dims[0]}/{dims[1]}"
        )
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def can_read_split(nope: jax.Array) -> bool:
    return nope.shape[-1] > 0 and nope.shape[-1] % SLAB_COLUMNS == 0


def _tags(operands: Operands, settings: PrefillSettings) -> tuple[Tags, Tags] | None:
    return (
        Tags.given_or_default(operands, settings.q.tokens(operands), settings.k.tokens(operands))
        if _TAG_OPERANDS & operands.keys()
        else None
    )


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


def _schedule(
    operands: Operands, settings: PrefillSettings, backward: bool, owns_queries: bool
) -> tuple[list[jax.Array], MaskRule]:
    own_rows, other_rows = kernels().prefill_tile_rows(settings.q.dim(operands), settings.v.width, backward)
    tokens = settings.q.tokens(operands), settings.k.tokens(operands)
    tags = _tags(operands, settings)
    rule = settings.rule if owns_queries else settings.rule.transposed()

    def own_first(of_queries: _Side, of_keys: _Side) -> tuple[_Side, _Side]:
        return (of_queries, of_keys) if owns_queries else (of_keys, of_queries)

    whole = Sequences.of(operands, *tokens)
    queries, keys, invalid = whole if tags else whole.trimmed(settings.rule)
    sequences = _sequence_table(*own_first(queries, keys), invalid, own_first(*tokens), own_rows)
    if tags is None:
        return [sequences, absent(jnp.int32), absent(jnp.int32), absent(jnp.uint8)], rule
    own, other = own_first(*tags)
    classes = classify_tiles(own, other, rule, own_rows, other_rows)
    classes = jnp.pad(classes, [(0, 0), (0, 0), (0, -classes.shape[2] % 4)])
    return [sequences, jnp.stack(own, axis=-1), jnp.stack(other, axis=-1), classes], rule


def _call(
    target: str,
    operands: Operands,
    settings: PrefillSettings,
    schedule: tuple[list[jax.Array], MaskRule],
    more_operands: list[jax.Array],
    results: list[jax.ShapeDtypeStruct | None],
) -> list[jax.Array]:
    """Returns those of the `results` that are not None."""
    tables, rule = schedule
    q, k, v = (operands[view.operand] for view in (settings.q, settings.k, settings.v))
    q_rope, k_rope = (operands.get(name, absent(q.dtype)) for name in ("q_rope", "k_rope"))
    shapes = [
        jax.ShapeDtypeStruct((1,), jnp.int32),
        *(r or jax.ShapeDtypeStruct((0,), jnp.float32) for r in results),
    ]
    _, *arrays = jax.ffi.ffi_call(target, shapes)(
        *(q, q_rope, k, k_rope, v),
        *tables,
        *more_operands,
        columns=np.array([n for view in (settings.q, settings.k, settings.v) for n in view[1:]], np.int32),
        rule=np.array(rule, np.int32),
        softmax_scale=np.float32(settings.scale),
    )
    return [array for array, shape in zip(arrays, results, strict=True) if shape is not None]


def _zero_where(operands: Operands, unused: jax.Array, *names: str) -> Operands:
    return operands | {
        name: jnp.where(unused[..., None], 0, operands[name]) for name in names if name in operands
    }


def _without_unused_tokens(operands: Operands, settings: PrefillSettings) -> Operands:
    """A weight of zero does not hide a NaN, and tags can leave a token out in the middle of a tile."""
    tags = _tags(operands, settings)
    if tags is None or settings.attends_itself:
        return operands
    unseen = ~pair_mask(*tags, settings.rule).any(axis=1)[..., None]
    if "d_out" not in operands:
        return _zero_where(operands, unseen, "v")
    operands = _zero_where(operands, unseen, "k", "k_rope", "v")
    return _zero_where(operands, operands["lse"] == -jnp.inf, "q", "q_rope", "d_out")


def forward(operands: Operands, settings: PrefillSettings) -> tuple[jax.Array, ...]:
    q = operands[settings.q.operand]
    out = jax.ShapeDtypeStruct((*q.shape[:3], settings.v.width), q.dtype)
    statistic = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    results = [out, statistic, statistic if settings.wants_max_logits else None]
    schedule = _schedule(operands, settings, backward=False, owns_queries=True)
    sink = operands.get("sink", absent(jnp.float32))
    operands = _without_unused_tokens(operands, settings)
    return tuple(_call("jax_mla_prefill_forward", operands, settings, schedule, [sink], results))


def backward(operands: Operands, settings: PrefillSettings) -> tuple[jax.Array, ...]:
    operands = _without_unused_tokens(operands, settings)
    q, k = operands[settings.q.operand], operands[settings.k.operand]

    def gradient(like: jax.Array, width: int) -> jax.ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct((*like.shape[:3], width), q.dtype) if width else None

    dim = settings.q.dim(operands)
    of_queries = [gradient(q, settings.q.width), gradient(q, dim - settings.q.width)]
    of_keys = [
        gradient(k, settings.k.width),
        gradient(k, dim - settings.k.width),
        gradient(k, settings.v.width),
    ]
    lse = operands["lse"]
    rows = [operands["d_out"], jnp.where(lse == -jnp.inf, 0, lse * math.log2(math.e)), operands["delta"]]

    def run_pass(owns_queries: bool, results: list[jax.ShapeDtypeStruct | None]) -> list[jax.Array]:
        schedule = _schedule(operands, settings, backward=True, owns_queries=owns_queries)
        return _call("jax_mla_prefill_backward", operands, settings, schedule, rows, results)

    sequences = operands["cu_q"].shape[1] - 1 if "cu_q" in operands else 1
    # The lengths of segments are not known here, and they are mostly used to pack short documents.
    if settings.deterministic or "q_segments" in operands or k.shape[1] < _ATOMICS_PAY_FROM * sequences:
        return (*run_pass(True, [*of_queries, *[None] * 4]), *run_pass(False, [None, None, *of_keys, None]))
    batch, tokens, heads, _ = q.shape
    per_head = kernels().prefill_sum_shape(dim, settings.v.width, batch * tokens, batch * sequences)
    sums = jax.ShapeDtypeStruct((heads, *per_head), jnp.float32)
    return tuple(run_pass(False, [*of_queries, *of_keys, sums])[:-1])
