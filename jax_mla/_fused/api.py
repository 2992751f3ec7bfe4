"""Checks the arguments of the fused steps."""

import functools
import math
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_mla._cache.checks import cache_array, cache_scale
from jax_mla._cache.formats import format_of
from jax_mla._core import checks, extension
from jax_mla._core.backend import Backend, Implementation, choose_backend
from jax_mla._core.mesh import may_be_sharded
from jax_mla._core.softmax import common_dtype
from jax_mla._fused import cuda, op
from jax_mla._fused.arguments import Columns, Norm, Pairing, Pooled, Projection, Rotation, Values
from jax_mla._fused.call import Cut, ExpandOperands, ProjectionOperands, ProjectionSettings


def concat_and_cache_mla_rope_fused(
    q: Values | tuple[Values, Values],
    kv_c: Values,
    k_pe: Values | None,
    k_cache: ArrayLike,
    slot_mapping: ArrayLike,
    rotation: Rotation | None,
    *,
    q_norm: Norm | None = None,
    kv_norm: Norm | None = None,
    k_up: ArrayLike | None = None,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Any, jax.Array]:
    """Rotates new tokens' queries and keys, and writes the keys into the cache, in one kernel.

    Args:
      q: `[tokens, heads, dim]`, or a pair `(nope, rope)`.
      kv_c, k_pe, k_cache, slot_mapping, kv_format, scale: As in `concat_and_cache_mla`. A row is `kv_c`
        and then any `k_pe`. These two and the queries may be `Columns` of a wider product.
      rotation: For the queries, or their rope part, and for the rows. None leaves them unrotated.
      q_norm: For each head of a `q` that is not a pair, before the rotation.
      kv_norm: For `kv_c`, before the rotation.
      k_up: `[rank, heads, nope]`. Absorbed into a pair's nope part, which becomes `[tokens, heads, rank]`.
      dtype: What queries and rows are rounded to. By default that of their values.
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.

    Returns:
      The queries, as a pair if they came as one, and the updated cache: in place if it is donated.
    """
    step = functools.partial(Projection, rotation=rotation, dtype=dtype)
    row = kv_c if k_pe is None else (kv_c, k_pe)
    rows = {
        "kv_c": step(
            row, kv_norm, k_cache=k_cache, slot_mapping=slot_mapping, kv_format=kv_format, scale=scale
        )
    }
    if not isinstance(q, tuple | list):
        checks.expect_none("a q in two parts", k_up=k_up)
        return _finish({"q": step(q, q_norm)} | rows, implementation)
    if len(q) != 2 or q_norm is not None:
        raise ValueError(f"q has {len(q)} parts; expected a pair (nope, rope) without q_norm, or an array.")
    rows["q's rope part"] = step(q[1])
    if k_up is None and not isinstance(q[0], Columns):
        cache, rope = _finish(rows, implementation)
        return (checks.float_array("q's nope part", q[0]).astype(rope.dtype), rope), cache
    nope, cache, rope = _finish(
        {"q's nope part": step(q[0], rotation=None, k_up=k_up)} | rows, implementation
    )
    return (nope, rope), cache


def finish_projections(
    *projections: Projection, prefetch: ArrayLike | None = None, implementation: Implementation | None = None
) -> tuple[jax.Array, ...]:
    """Takes the steps of up to six projections in one kernel. More take further launches.

    Args:
      *projections: Each says what follows a product: a norm, RoPE, absorption or a cache write.
      prefetch: Weights that a later kernel will read. A small call starts to bring them into the GPU's cache.
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.

    Returns:
      For each projection its finished values, or its updated cache: in place if that is donated.
    """
    return _finish({f"projection {i}": own for i, own in enumerate(projections)}, implementation, prefetch)


def expand_values(
    latents: ArrayLike,
    v_up: ArrayLike,
    *,
    prefetch: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Turns attention's output over latent rows into each head's values.

    Args:
      latents: `[tokens, heads, rank]` or `[batch, q_len, heads, rank]`.
      v_up: `[rank, heads, dim]`. It is rounded to the dtype of `latents`.
      prefetch: As in `finish_projections`: the weights of the output's product.
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.

    Returns:
      The shape of `latents`, with `dim` for `rank`.
    """
    latents = checks.float_array("latents", latents)
    checks.expect_shape(
        "latents", latents, ("batch q_len" if latents.ndim == 4 else "tokens") + " heads rank"
    )
    *leading, heads, rank = latents.shape
    v_up = checks.float_array("v_up", v_up, "rank heads dim", rank=rank, heads=heads)
    operands = ExpandOperands(latents=jax.lax.collapse(latents, 0, -2), v_up=v_up)
    backend = _backend(implementation, cuda.why_no_expansion(operands))
    values = op.expand_values(operands.replace(prefetch=_hint(prefetch, operands)), backend)
    return values.reshape(*leading, *v_up.shape[1:])


def _backend(implementation: Implementation | None, why_unsupported: str | None) -> Backend:
    """As for the cache functions, the portable path costs too little to warn of it."""
    if implementation is None and (why_unsupported or extension.why_unavailable()):
        return "xla"
    return choose_backend(implementation, lambda: why_unsupported)


def _hint(prefetch: ArrayLike | None, operands: Any) -> jax.Array | None:
    """Left out wherever passing it could cost a copy."""
    if prefetch is None:
        return None
    array = checks.float_array("prefetch", prefetch)
    is_free = isinstance(array, jax.core.Tracer) and not may_be_sharded((array, operands))
    return (
        array.ravel() if is_free and extension.takes_hopper() and 0 < array.size <= checks.INT32_MAX else None
    )


class _Checked(NamedTuple):
    operands: ProjectionOperands
    settings: ProjectionSettings
    lacks_heads: bool


def _finish(
    projections: dict[str, Projection],
    implementation: Implementation | None,
    prefetch: ArrayLike | None = None,
) -> Any:
    checked = [_checked(name, projection) for name, projection in projections.items()]
    group = [own.operands for own in checked]
    results = op.finish_projections(
        (*(first.replace(prefetch=_hint(prefetch, group)) for first in group[:1]), *group[1:]),
        tuple(own.settings for own in checked),
        tuple(_backend(implementation, cuda.why_unsupported(*own[:2])) for own in checked),
    )
    return tuple(x.squeeze(1) if own.lacks_heads else x for x, own in zip(results, checked, strict=True))


def _part(name: str, values: Values) -> tuple[jax.Array, Cut, tuple[int, ...]]:
    """The operand, where the values lie in it, and their shape."""
    if not isinstance(values, Columns):
        array = checks.float_array(name, values)
        checks.expect_shape(name, array, "tokens dim" if array.ndim == 2 else "tokens heads dim")
        return (
            array[None] if array.ndim == 3 else array[None, :, None],
            Cut(0, 1, array.shape[-1]),
            array.shape,
        )
    product = checks.float_array(f"{name}'s product", values.product)
    checks.expect_shape(
        f"{name}'s product", product, "tokens width" if product.ndim == 2 else "terms tokens width"
    )
    start = checks.static_int(f"{name}'s start", values.start, minimum=0)
    if not isinstance(values.shape, tuple) or len(values.shape) not in (1, 2):
        raise ValueError(f"{name}'s shape is {values.shape!r}; expected (dim,) or (heads, dim).")
    shape = tuple(checks.static_int(f"A size in {name}'s shape", size, minimum=0) for size in values.shape)
    if (end := start + math.prod(shape)) > product.shape[-1]:
        raise ValueError(
            f"{name} is the columns from {start} to {end}, but its product has {product.shape[-1]}."
        )
    terms = jnp.expand_dims(product, (0, 2) if product.ndim == 2 else 2)
    return terms, Cut(start, math.prod(shape[:-1]), shape[-1]), (product.shape[-2], *shape)


def _pooled(name: str, pooled: Pooled) -> tuple[dict[str, jax.Array], list[Cut], tuple[int, ...]]:
    bias = checks.float_array(f"{name}'s bias", pooled.bias, "ratio series dim")
    ratio, series, dim = bias.shape
    if not ratio * series:
        raise ValueError(f"{name}'s bias has shape {bias.shape}; expected a ratio and series of at least 1.")
    state = checks.float_array(
        f"{name}'s state", pooled.state, "rows series both", series=series, both=2 * dim
    )
    members = checks.index_array(f"{name}'s members", pooled.members, "tokens span", span=series * ratio)
    return (
        {"first": state[None], "members": members, "gate_bias": bias},
        [Cut(0, 1, dim)],
        (len(members), dim),
    )


def _values(name: str, values: Any) -> tuple[dict[str, jax.Array], list[Cut], tuple[int, ...]]:
    """The operands, where the parts lie in them, and the first part's shape."""
    if isinstance(values, Pooled):
        return _pooled(name, values)
    given = values if isinstance(values, tuple | list) else [values]
    if len(given) not in (1, 2):
        raise ValueError(f"{name} has {len(given)} parts; expected an array or a pair (nope, rope).")
    parts, cuts, shapes = zip(*(_part(name, part) for part in given), strict=True)
    if len({(shape[0], math.prod(shape[1:-1])) for shape in shapes}) > 1:
        raise ValueError(
            f"{name} has parts of shapes {shapes[0]} and {shapes[1]}; expected equal tokens and heads."
        )
    return dict(zip(("first", "second"), parts, strict=False)), list(cuts), shapes[0]


def _checked(name: str, projection: Projection) -> _Checked:
    for field, kind in (("", Projection), ("norm", Norm), ("rotation", Rotation)):
        value = getattr(projection, field) if field else projection
        if not isinstance(value, kind) and not (field and value is None):
            raise TypeError(f"{name} has a {type(value).__name__} where jax_mla.{kind.__name__} belongs.")
    arrays, cuts, shape = _values(name, projection.values)
    parts = ProjectionOperands(**arrays).parts()
    dtype = jnp.dtype(common_dtype(*parts) if projection.dtype is None else projection.dtype)
    checks.float_dtype(f"{name}'s result", dtype)
    settings = ProjectionSettings(tuple(cuts), dtype)
    tokens, heads, dim = shape[0], math.prod(shape[1:-1]), settings.dim

    if norm := projection.norm:
        for field in ("weight", "bias"):
            if (array := getattr(norm, field)) is not None:
                arrays[field] = checks.float_array(
                    f"The norm's {field} for {name}", array, "dim", dim=cuts[0].dim
                )
        settings = settings._replace(
            norm="centred" if checks.static_flag("centred", norm.centred) else "rms",
            epsilon=float(norm.epsilon),
            gain=float(norm.gain),
        )
    if rotation := projection.rotation:
        arrays["cos"] = checks.float_array("cos", rotation.cos, "tokens pairs", tokens=tokens)
        pairs = arrays["cos"].shape[1]
        arrays["sin"] = checks.float_array("sin", rotation.sin, "tokens pairs", tokens=tokens, pairs=pairs)
        if 2 * pairs > dim:
            raise ValueError(
                f"cos has {pairs} pairs; expected at most {dim // 2}, for the {dim} columns of {name}."
            )
        if rotation.pairing not in get_args(Pairing):
            raise ValueError(f"pairing is {rotation.pairing!r}; expected one of {get_args(Pairing)}.")
        settings = settings._replace(
            pairing=rotation.pairing, rope_start=0 if rotation.leading else dim - 2 * pairs
        )
    if projection.k_up is not None:
        arrays["k_up"] = checks.float_array("k_up", projection.k_up, "rank heads dim", heads=heads, dim=dim)
    if projection.k_cache is None:
        fields = ("slot_mapping", "kv_format", "scale")
        checks.expect_none("k_cache", **{field: getattr(projection, field) for field in fields})
        return _Checked(ProjectionOperands(**arrays), settings, len(shape) == 2)

    if projection.k_up is not None:
        raise ValueError(f"{name} has both k_up, which is for queries, and a k_cache; pass only one.")
    cache = cache_array("k_cache", projection.k_cache)
    checks.expect_shape("k_cache", cache, "pages page_size kv_heads row", kv_heads=heads)
    found = format_of("k_cache", cache, dim, projection.kv_format)
    operands = ProjectionOperands(
        **arrays,
        cache=cache,
        slots=checks.index_array("slot_mapping", projection.slot_mapping, "tokens", tokens=tokens),
        scale=cache_scale("scale", projection.scale, found),
    )
    return _Checked(operands, settings._replace(kv_format=found), False)
