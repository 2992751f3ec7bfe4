"""Dense prefill: attention with per-head keys and values, for prompts and for training."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import Implementation, choose_backend
from jax_mla._cuda import prefill as cuda
from jax_mla._masks import MAX_POSITION, MaskRule
from jax_mla._prefill_op import prefill
from jax_mla._settings import PrefillSettings, View
from jax_mla._transforms import Operands, present
from jax_mla._xla.rows import join_parts

_Inputs = tuple[Operands, tuple[View, View, View]]


def mla_attention(
    q: checks.Split,
    k: checks.Split,
    v: ArrayLike,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    segment_ids: ArrayLike | None = None,
    kv_segment_ids: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    attn_sink: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    deterministic: bool = False,
    return_stats: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Attention on batches as JAX models hold them. Differentiable in `q`, `k`, `v` and `attn_sink`.

    Args:
      q: `[batch, len, heads, dim]`, or a pair `(nope, rope)`.
      k: `[batch, kv_len, kv_heads, dim]`, or a pair whose rope part may have one head, shared by all.
      v: `[batch, kv_len, kv_heads, dim_v]`.
      softmax_scale: Static; `dim ** -0.5` by default.
      causal: Keep keys up to the query's position. By default the last query has the last key's.
      segment_ids, kv_segment_ids: `[batch, len]`. Tokens attend where their ids are equal.
      positions, kv_positions: `[batch, len]`, in any order. They replace the index in the masks.
      attn_sink: `[heads]`. Scales the output by `1 / (1 + exp(sink - lse))`.
      window: Keep keys less than this far away, on either side.
      chunk: Keep keys with the same `position // chunk`.
      deterministic: Make the gradient of `q` bitwise repeatable. The others always are.
      return_stats: Also return `max_logits`, which carries no gradient, and `lse`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    The `kv_` forms default to the queries'.

    Returns:
      `out [batch, len, heads, dim_v]`, or `(out, max_logits, lse)` with f32 statistics `[batch, len, heads]`.
      A query without keys has zeros and `-inf`.
    """
    operands, views = _separate_inputs(q, k, v, "batch len", "batch kv_len")
    (batch, q_len), kv_len = operands["q"].shape[:2], operands["k"].shape[1]
    if segment_ids is None and kv_segment_ids is not None:
        raise ValueError("kv_segment_ids is given without segment_ids; pass both.")
    for name, kind, own, of_keys in (
        ("segment_ids", "segments", segment_ids, kv_segment_ids),
        ("positions", "positions", positions, kv_positions),
    ):
        if own is not None:
            operands[f"q_{kind}"] = checks.index_array(name, own, "batch len", batch=batch, len=q_len)
            if of_keys is None and q_len != kv_len:
                raise ValueError(
                    f"{name} is for {q_len} queries, but there are {kv_len} keys; pass kv_{name} too."
                )
        if own is not None or of_keys is not None:
            given = own if of_keys is None else of_keys
            operands[f"kv_{kind}"] = checks.index_array(
                f"kv_{name}", given, "batch kv_len", batch=batch, kv_len=kv_len
            )
    out, lse, *max_logits = _attend(
        (operands, views),
        softmax_scale,
        causal,
        deterministic,
        attn_sink=attn_sink,
        window=window,
        chunk=chunk,
        implementation=implementation,
        wants_max_logits=checks.static_flag("return_stats", return_stats),
        attends_itself=q_len == kv_len and kv_segment_ids is None and kv_positions is None,
    )
    return (out, jax.lax.stop_gradient(max_logits[0]), lse) if max_logits else out


def flash_attn_varlen_func(
    q: checks.Split,
    k: checks.Split,
    v: ArrayLike,
    cu_seqlens_qo: ArrayLike,
    cu_seqlens_kv: ArrayLike,
    max_seqlen_qo: int | None = None,
    max_seqlen_kv: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    attn_sink: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attention within sequences that are laid end to end. Differentiable through `out` and `lse`.

    Args:
      q: `[tokens_q, heads, dim]`, or a pair `(nope, rope)`.
      k: `[tokens_kv, kv_heads, dim]`, or a pair whose rope part may have one head, shared by all.
      v: `[tokens_kv, kv_heads, dim_v]`.
      cu_seqlens_qo, cu_seqlens_kv: `[sequences + 1]` boundaries. Tokens outside them are padding. A sequence
        whose boundaries descend or pass the end gets NaN.
      max_seqlen_qo, max_seqlen_kv, is_varlen: Accepted as in FlashMLA, and not needed.
      dropout_p: Must be 0.

    The other arguments are as in `mla_attention`.

    Returns:
      `out [tokens_q, heads, dim_v]` and f32 `lse [tokens_q, heads]`.
      A query without keys has zeros and `-inf`.
    """
    return _attend_varlen(
        _separate_inputs(q, k, v, "tokens_q", "tokens_kv"),
        (cu_seqlens_qo, cu_seqlens_kv),
        dropout_p,
        softmax_scale,
        causal,
        deterministic,
        attn_sink=attn_sink,
        window=window,
        chunk=chunk,
        implementation=implementation,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: ArrayLike,
    cu_seqlens: ArrayLike,
    max_seqlen: int | None,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`flash_attn_varlen_func` on `qkv [tokens, heads, 2 * head_dim_qk + dim_v]`, which is read in place.

    `options` are its keyword arguments.
    """
    packed = checks.float_array("qkv", qkv, "tokens heads columns")
    q, k, v = _packed_views("qkv", packed, head_dim_qk, keywide_parts=2)
    inputs = {"qkv": packed}, (q, k, v)
    return _attend_varlen(
        inputs, (cu_seqlens, cu_seqlens), dropout_p, softmax_scale, causal, deterministic, **options
    )


def flash_attn_varlen_kvpacked_func(
    q: checks.Split,
    kv: ArrayLike,
    cu_seqlens_qo: ArrayLike,
    cu_seqlens_kv: ArrayLike,
    max_seqlen_qo: int | None,
    max_seqlen_kv: int | None,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`flash_attn_varlen_func` on `kv [tokens_kv, kv_heads, head_dim_qk + dim_v]`, which is read in place.

    `options` are its keyword arguments.
    """
    operands = _parts("q", q, "tokens_q heads dim")
    packed = checks.float_array("kv", kv, "tokens_kv kv_heads columns")
    k, v = _packed_views("kv", packed, head_dim_qk, keywide_parts=1)
    inputs = operands | {"kv": packed}, (_whole("q", operands), k, v)
    boundaries = cu_seqlens_qo, cu_seqlens_kv
    return _attend_varlen(inputs, boundaries, dropout_p, softmax_scale, causal, deterministic, **options)


def _whole(name: str, operands: Operands) -> View:
    return View(name, 0, operands[name].shape[-1])


def _packed_views(name: str, packed: jax.Array, head_dim_qk: int, keywide_parts: int) -> list[View]:
    dim = checks.static_int("head_dim_qk", head_dim_qk, minimum=1)
    dim_v = packed.shape[-1] - keywide_parts * dim
    if dim_v < 1:
        raise ValueError(
            f"{name} has {packed.shape[-1]} columns, which leaves no values with head_dim_qk={dim}."
        )
    return [View(name, part * dim, width) for part, width in enumerate([dim] * keywide_parts + [dim_v])]


def _parts(name: str, value: checks.Split, axes: str, **sizes: int) -> Operands:
    nope, rope = checks.split_array(name, value, axes, **sizes)
    if rope is not None and not cuda.can_read_split(nope):
        nope, rope = join_parts(nope, rope), None
    return present(**{name: nope, f"{name}_rope": rope})


def _separate_inputs(q: checks.Split, k: checks.Split, v: ArrayLike, q_axes: str, kv_axes: str) -> _Inputs:
    operands = _parts("q", q, f"{q_axes} heads dim")
    operands |= _parts("k", k, f"{kv_axes} kv_heads dim", batch=len(operands["q"]))
    leading = dict(zip(f"{kv_axes} kv_heads".split(), operands["k"].shape, strict=False))
    operands["v"] = checks.float_array("v", v, f"{kv_axes} kv_heads dim_v", **leading)
    return operands, (_whole("q", operands), _whole("k", operands), _whole("v", operands))


def _attend_varlen(
    inputs: _Inputs,
    boundaries: tuple[ArrayLike, ArrayLike],
    dropout_p: float,
    *arguments: Any,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}; dropout is not supported, so expected 0.")
    operands, views = inputs
    cu_q = checks.boundaries("cu_seqlens_qo", boundaries[0])
    cu_kv = checks.index_array("cu_seqlens_kv", boundaries[1], "boundaries", boundaries=len(cu_q))
    batched = {name: array[None] for name, array in (operands | {"cu_q": cu_q, "cu_kv": cu_kv}).items()}
    out, lse = _attend((batched, views), *arguments, wants_max_logits=False, attends_itself=False, **options)
    return out[0], lse[0]


def _attend(
    inputs: _Inputs,
    softmax_scale: float | None,
    causal: bool,
    deterministic: bool,
    *,
    wants_max_logits: bool,
    attends_itself: bool,
    attn_sink: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, ...]:
    operands, (q, k, v) = inputs
    checks.expect_compatible_dtypes(**{view.operand: operands[view.operand] for view in (q, k, v)})
    (batch, tokens_q, heads, _), (_, tokens_kv, kv_heads, _) = (
        operands[q.operand].shape,
        operands[k.operand].shape,
    )
    q_dim, k_dim = q.dim(operands), k.dim(operands)
    if q_dim != k_dim or q_dim == 0 or v.width == 0:
        raise ValueError(
            f"q, k and v have dims {q_dim}, {k_dim} and {v.width}; expected the first two equal, and none 0."
        )
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads}.")
    checks.expect_at_most("The number of tokens", max(tokens_q, tokens_kv), MAX_POSITION)
    checks.expect_at_most(
        "batch * tokens * heads", batch * max(tokens_q * heads, tokens_kv * kv_heads), 2**30
    )

    operands = operands | present(sink=checks.sink_array(attn_sink, heads))
    settings = PrefillSettings(
        q,
        k,
        v,
        scale=checks.static_scale("softmax_scale", softmax_scale, q_dim),
        rule=MaskRule.from_arguments(causal, window, chunk),
        deterministic=checks.static_flag("deterministic", deterministic),
        wants_max_logits=wants_max_logits,
        attends_itself=attends_itself,
    )
    return prefill(
        operands, settings, choose_backend(implementation, lambda: cuda.why_unsupported(operands, settings))
    )
