"""Dense prefill: attention with per-head keys and values, for prompts and for training."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._core import checks
from jax_mla._core.backend import Implementation, choose_backend
from jax_mla._core.masks import MaskRule
from jax_mla._core.operands import Results
from jax_mla._core.split import join_parts
from jax_mla._prefill import bitmask, cuda, tags
from jax_mla._prefill.call import Columns, PrefillOperands, PrefillSettings
from jax_mla._prefill.op import prefill

_Inputs = tuple[PrefillOperands, list[Columns]]
"""The operands, and the columns of `q`, `k` and `v` in them."""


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
    mask: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    attn_sink: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    descale_q: ArrayLike | None = None,
    descale_k: ArrayLike | None = None,
    descale_v: ArrayLike | None = None,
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
      positions, kv_positions: `[batch, len]`, in any order and within int32. They replace the index in the
        masks.
      mask: bool `[batch or 1, len, kv_len]`, shared by all heads. True keeps a key.
      indices: The same choice as integers `[batch or 1, len, topk]`: each query's keys, in any order. Those
        outside `[0, kv_len)` are skipped, and repeats count once.
      attn_sink: `[heads]`. Scales the output by `1 / (1 + exp(sink - lse))`.
      window: Keep keys less than this far away, on either side.
      chunk: Keep keys with the same `position // chunk`.
      descale_q, descale_k, descale_v: The scales of `float8_e4m3fn` inputs. Positive scalars; 1 by default.
        Such inputs give a bf16 `out`, and have no gradients.
      deterministic: Make the gradient of `q` bitwise repeatable. The others always are.
      return_stats: Also return `max_logits`, which carries no gradient, and `lse`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    The `kv_` forms default to the queries'.

    Returns:
      `out [batch, len, heads, dim_v]`, or `(out, max_logits, lse)` with f32 statistics `[batch, len, heads]`.
      A query without keys has zeros and `-inf`.
    """
    operands, columns = _separate_inputs(q, k, v, "batch len", "batch kv_len")
    if segment_ids is None and kv_segment_ids is not None:
        raise ValueError("kv_segment_ids is given without segment_ids; pass both.")
    if segment_ids is not None:
        ids = tags.segment_ids(
            *_token_integers("segment_ids", segment_ids, kv_segment_ids, operands).values()
        )
        operands = operands.replace(q_segments=ids[0], kv_segments=ids[-1])
    misplaced = None
    for name, values in _token_integers("positions", positions, kv_positions, operands).items():
        checked, is_outside = tags.positions(name, values)
        operands = operands.replace(kv_positions=checked)
        if name == "positions":
            operands, misplaced = operands.replace(q_positions=checked), is_outside
    results = _attend(
        (operands, columns),
        softmax_scale,
        causal,
        deterministic,
        attn_sink=attn_sink,
        window=window,
        chunk=chunk,
        descale_q=descale_q,
        descale_k=descale_k,
        descale_v=descale_v,
        implementation=implementation,
        statistics=("lse", "max_logits") if checks.static_flag("return_stats", return_stats) else ("lse",),
        attends_itself=operands.q_len == operands.kv_len and kv_segment_ids is None and kv_positions is None,
        choice=_choice_of_keys(mask, indices, operands),
    )
    out, lse, *max_logits = results if misplaced is None else _spoil(results, misplaced)
    return (out, jax.lax.stop_gradient(max_logits[0]), lse) if max_logits else out


def _token_integers(name: str, of_queries: Any, of_keys: Any, operands: PrefillOperands) -> dict[str, Any]:
    """Those that are given, by their argument's name. The last serves the keys."""
    batch, q_len, kv_len = len(operands.q), operands.q_len, operands.kv_len
    given = {}
    if of_queries is not None:
        given[name] = checks.integer_array(name, of_queries, "batch len", batch=batch, len=q_len)
        if of_keys is None and q_len != kv_len:
            raise ValueError(
                f"{name} is for {q_len} queries, but there are {kv_len} keys; pass kv_{name} too."
            )
    if of_keys is not None:
        given[f"kv_{name}"] = checks.integer_array(
            f"kv_{name}", of_keys, "batch kv_len", batch=batch, kv_len=kv_len
        )
    return given


def _choice_of_keys(mask: Any, indices: Any, operands: PrefillOperands) -> jax.Array | None:
    """Whichever of the two is given."""
    if mask is not None and indices is not None:
        raise ValueError("mask and indices are two forms of one choice of keys; pass only one of them.")
    if mask is None and indices is None:
        return None
    name, value = ("mask", mask) if indices is None else ("indices", indices)
    value = checks.host_or_device_array(name, value)
    sizes = {"batch": 1 if value.shape[:1] == (1,) else len(operands.q), "len": operands.q_len}
    if indices is None:
        return checks.bool_array(name, value, "batch len kv_len", kv_len=operands.kv_len, **sizes)
    return checks.index_array(name, value, "batch len topk", **sizes)


@jax.jit
def _spoil(results: Results, queries: jax.Array) -> Results:
    return tuple(jnp.where(jnp.expand_dims(queries, range(2, x.ndim)), jnp.nan, x) for x in results)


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
    descale_q: ArrayLike | None = None,
    descale_k: ArrayLike | None = None,
    descale_v: ArrayLike | None = None,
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
        descale_q=descale_q,
        descale_k=descale_k,
        descale_v=descale_v,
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
    packed = checks.float_array("qkv", qkv, "tokens heads columns", True)
    columns = _packed_columns("qkv", packed, head_dim_qk, keywide_parts=2)
    inputs = PrefillOperands(q=packed, k=packed, v=packed), columns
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
    nope, rope = _parts("q", q, "tokens_q heads dim")
    packed = checks.float_array("kv", kv, "tokens_kv kv_heads columns", True)
    columns = [Columns(0, nope.shape[-1]), *_packed_columns("kv", packed, head_dim_qk, keywide_parts=1)]
    inputs = PrefillOperands(q=nope, q_rope=rope, k=packed, v=packed), columns
    boundaries = cu_seqlens_qo, cu_seqlens_kv
    return _attend_varlen(inputs, boundaries, dropout_p, softmax_scale, causal, deterministic, **options)


def _packed_columns(name: str, packed: jax.Array, head_dim_qk: int, keywide_parts: int) -> list[Columns]:
    dim = checks.static_int("head_dim_qk", head_dim_qk, minimum=1)
    dim_v = packed.shape[-1] - keywide_parts * dim
    if dim_v < 1:
        raise ValueError(
            f"{name} has {packed.shape[-1]} columns, which leaves no values with head_dim_qk={dim}."
        )
    return [Columns(part * dim, width) for part, width in enumerate([dim] * keywide_parts + [dim_v])]


def _parts(name: str, value: checks.Split, axes: str, **sizes: int) -> tuple[jax.Array, jax.Array | None]:
    nope, rope = checks.split_array(name, value, axes, True, **sizes)
    return (nope, rope) if cuda.can_read_split(nope) else (join_parts(nope, rope), None)


def _separate_inputs(q: checks.Split, k: checks.Split, v: ArrayLike, q_axes: str, kv_axes: str) -> _Inputs:
    q_nope, q_rope = _parts("q", q, f"{q_axes} heads dim")
    k_nope, k_rope = _parts("k", k, f"{kv_axes} kv_heads dim", batch=len(q_nope))
    leading = dict(zip(f"{kv_axes} kv_heads".split(), k_nope.shape, strict=False))
    values = checks.float_array("v", v, f"{kv_axes} kv_heads dim_v", True, **leading)
    operands = PrefillOperands(q=q_nope, q_rope=q_rope, k=k_nope, k_rope=k_rope, v=values)
    return operands, [Columns(0, array.shape[-1]) for array in (q_nope, k_nope, values)]


def _attend_varlen(
    inputs: _Inputs,
    boundaries: tuple[ArrayLike, ArrayLike],
    dropout_p: float,
    *arguments: Any,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}; dropout is not supported, so expected 0.")
    operands, columns = inputs
    cu_q = checks.boundaries("cu_seqlens_qo", boundaries[0])
    cu_kv = checks.index_array("cu_seqlens_kv", boundaries[1], "boundaries", boundaries=len(cu_q))
    operands = operands.replace(cu_seqlens_q=cu_q, cu_seqlens_kv=cu_kv)
    # A packed array is several operands. An eager call should still copy it only once.
    distinct = {id(array): array for array in jax.tree.leaves(operands)}
    batched = {key: array[None] for key, array in distinct.items()}
    operands = jax.tree.map(lambda array: batched[id(array)], operands)
    out, lse = _attend(
        (operands, columns), *arguments, statistics=("lse",), attends_itself=False, choice=None, **options
    )
    return out.squeeze(0), lse.squeeze(0)


def _descales(operands: PrefillOperands, **given: ArrayLike | None) -> jax.Array | None:
    """Also checks that all inputs are FP8, or none."""
    dtypes = operands.q.dtype, operands.k.dtype, operands.v.dtype
    if checks.E4M3 in dtypes and len(set(dtypes)) > 1:
        raise TypeError(
            "q, k and v are {}, {} and {}; expected float8_e4m3fn for all or none.".format(*dtypes)
        )
    checked = {name: checks.scalar_array(name, x) for name, x in given.items()}
    scales = {name: x for name, x in checked.items() if x is not None}
    if not scales:
        return None
    if not operands.is_fp8:
        raise ValueError(
            f"{min(scales)} is given, but only float8_e4m3fn inputs have one, and q is {dtypes[0]}."
        )
    of_q, of_k, of_v = (scales.get(name, jnp.ones(1, jnp.float32)) for name in given)
    return jnp.concatenate([of_q * of_k, of_v])


def _attend(
    inputs: _Inputs,
    softmax_scale: float | None,
    causal: bool,
    deterministic: bool,
    *,
    statistics: tuple[str, ...],
    attends_itself: bool,
    choice: jax.Array | None,
    attn_sink: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    descale_q: ArrayLike | None = None,
    descale_k: ArrayLike | None = None,
    descale_v: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Results:
    operands, (q, k, v) = inputs
    checks.expect_compatible_dtypes(q=operands.q, k=operands.k, v=operands.v)
    heads, kv_heads = operands.q.shape[2], operands.k.shape[2]
    q_dim, k_dim = (
        columns.width + (0 if rope is None else rope.shape[-1])
        for columns, rope in ((q, operands.q_rope), (k, operands.k_rope))
    )
    if q_dim != k_dim or q_dim == 0 or v.width == 0:
        raise ValueError(
            f"q, k and v have dims {q_dim}, {k_dim} and {v.width}; expected the first two equal, and none 0."
        )
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads}.")
    operands.check_sizes()

    descales = _descales(operands, descale_q=descale_q, descale_k=descale_k, descale_v=descale_v)
    operands = operands.replace(sink=checks.sink_array(attn_sink, heads), descales=descales)
    settings = PrefillSettings(
        q,
        k,
        v,
        dim=q_dim,
        scale=checks.static_scale("softmax_scale", softmax_scale, q_dim),
        rule=MaskRule.from_arguments(causal, window, chunk),
        deterministic=checks.static_flag("deterministic", deterministic),
        statistics=statistics,
        attends_itself=attends_itself,
    )
    backend = choose_backend(implementation, lambda: cuda.why_unsupported(operands, settings))
    if choice is not None and choice.dtype == bool:
        hides_later_keys = settings.rule.after == 0 and operands.kv_positions is None
        operands = operands.replace(mask=bitmask.pack_bools(choice, backend, hides_later_keys))
    elif choice is not None:
        operands = operands.replace(mask=bitmask.pack_indices(choice, operands.kv_len, backend))
    return prefill(operands, settings, backend)
