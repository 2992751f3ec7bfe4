"""Attention in float64 NumPy, written from the definitions. It shares no code with the package."""

import ml_dtypes
import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def attend(q, keys, values, visible, scale, sink=None, round_to=None):
    """`q [heads, n, dim]` against `keys [m, dim]`, or one set per head. `lse` is -inf without keys.

    With `round_to`, probabilities and output are rounded as a plain 16-bit implementation must.
    """
    rounded = (lambda x: x) if round_to is None else (lambda x: f64(x.astype(round_to)))
    logits = np.where(visible, q @ keys.swapaxes(-1, -2) * scale, -np.inf)
    largest = logits.max(axis=-1, keepdims=True, initial=-1e300)
    weights = np.exp(logits - largest)
    total = weights.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        lse = largest + np.log(total)
        out = rounded(weights / np.where(total == 0, 1, total)) @ values
        if sink is not None:
            out = np.where(total == 0, 0, out / (1 + np.exp(f64(sink)[:, None, None] - lse)))
    return rounded(out), lse[..., 0]


def decode(q, cache, table, lengths, dim_v, scale=None, causal=False, sink=None, round_to=None, **masks):
    q, cache = f64(q), np.asarray(cache)
    batch, q_len, heads, dim = q.shape
    pages, page_size, kv_heads, _ = cache.shape
    table = np.arange(batch)[:, None] if table is None else np.asarray(table)
    out, lse = np.full((batch, q_len, heads, dim_v), np.nan), np.full((batch, heads, q_len), np.nan)
    for request, length in enumerate(map(int, np.asarray(lengths))):
        if not 0 <= length <= table.shape[1] * page_size:
            continue
        visible = visible_keys(request, q_len, length, causal, **masks)
        keys = np.flatnonzero(visible.any(axis=0))
        page = table[request, keys // page_size]
        if ((page < 0) | (page >= pages)).any():
            continue
        rows = f64(cache[page, keys % page_size])
        for kv_head, group in enumerate(np.split(np.arange(heads), kv_heads)):
            part, lse[request, group] = attend(
                q[request][:, group].swapaxes(0, 1),
                rows[:, kv_head, :dim],
                rows[:, kv_head, :dim_v],
                visible[:, keys],
                dim**-0.5 if scale is None else scale,
                None if sink is None else np.asarray(sink)[group],
                round_to,
            )
            out[request][:, group] = part.swapaxes(0, 1)
    return out, np.where(lse == -np.inf, np.inf, lse)


def visible_keys(request, q_len, length, causal, cache_starts=None, tree_mask=None, **by_position):
    visible = visible_pairs(np.arange(length - q_len, length), np.arange(length), causal, **by_position)
    if cache_starts is not None:
        visible &= np.arange(length) >= cache_starts[request]
    if tree_mask is not None and (new := min(q_len, length)):
        visible[:, -new:] &= tree_mask[request][:, -new:]
    return visible


def visible_pairs(q_positions, k_positions, causal=False, window=None, chunk=None):
    q, k = np.asarray(q_positions)[:, None], np.asarray(k_positions)[None]
    visible = np.ones((q.size, k.size), bool)
    if causal:
        visible &= k <= q
    if window is not None:
        visible &= np.abs(q - k) < window
    if chunk is not None:
        visible &= q // chunk == k // chunk
    return visible


def prefill(q, k, v, visible, scale, sink, d_out, d_lse, round_to=None):
    """One sequence, `[tokens, heads, dim]`. Returns its results and their gradients, by name."""
    rounded = (lambda x: x) if round_to is None else (lambda x: f64(x.astype(round_to)))
    group = q.shape[1] // k.shape[1]
    # Tokens that take no part may hold NaN.
    q, d_out = (np.where(visible.any(axis=1)[:, None], f64(x).swapaxes(0, 1), 0) for x in (q, d_out))
    k, v = (
        np.where(visible.any(axis=0)[:, None], f64(x).swapaxes(0, 1), 0).repeat(group, axis=0) for x in (k, v)
    )
    out, lse = attend(q, k, v, visible, scale, sink, round_to)

    logits = np.where(visible, q @ k.swapaxes(1, 2) * scale, -np.inf)
    safe_lse = np.where(np.isinf(lse), 0, lse)[..., None]
    p = np.exp(logits - safe_lse)
    # The sink is one more logit, whose value is zero.
    with_sink = safe_lse if sink is None else np.logaddexp(safe_lse, f64(sink)[:, None, None])
    weights = np.exp(logits - with_sink)
    delta = (d_out * out).sum(axis=-1, keepdims=True)
    d_logits = weights * (d_out @ v.swapaxes(1, 2) - delta) + p * np.where(
        visible, f64(d_lse).T[..., None], 0
    )
    d_logits = rounded(d_logits)

    def per_kv_head(gradient):
        return rounded(gradient.reshape(len(gradient) // group, group, *gradient.shape[1:]).sum(axis=1))

    results = {
        "out": out,
        "lse": lse,
        "max_logits": logits.max(axis=-1, initial=-np.inf),
        "dq": rounded(d_logits @ k * scale),
        "dk": per_kv_head(d_logits.swapaxes(1, 2) @ q * scale),
        "dv": per_kv_head(rounded(weights).swapaxes(1, 2) @ d_out),
        "d_sink": (np.expm1(safe_lse - with_sink) * delta)[..., 0],
    }
    return {name: array.swapaxes(0, 1) for name, array in results.items()}


def top_k(scores, k, starts=0, ends=None):
    """Ascending indices, then -1. NaN ranks highest, and ties go to the lower index."""
    with np.errstate(invalid="ignore"):
        scores = f64(scores)
    *leading, width = scores.shape
    starts, ends = (np.broadcast_to(x, leading) for x in (starts, width if ends is None else ends))
    result = np.full((*leading, k), -1)
    for row in np.ndindex(*leading):
        indices = np.arange(width)[max(starts[row], 0) : max(ends[row], 0)]
        own = scores[row][indices]
        best = np.lexsort((indices, np.where(np.isnan(own), 0, -own), ~np.isnan(own)))[:k]
        result[row][: len(best)] = np.sort(indices[best])
    return result


def assert_gradient_close(actual, exact, plain):
    """Like `assert_rows_close`, but against the plain implementation's total and worst row.

    A row's error comes mostly from one rounded number, its delta, so single rows compare by chance.
    """
    step = max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-4)
    assert actual.shape == exact.shape
    error, plain_error, size = (
        np.linalg.norm(x, axis=-1) for x in (f64(actual) - exact, plain - exact, exact)
    )
    for measure in (np.linalg.norm, lambda rows: rows.max(initial=0)):
        assert measure(error) <= 2 * measure(plain_error) + step / 4 * measure(size) + 1e-4


def assert_rows_close(actual, exact, plain):
    """Each row's error is at most twice the plain implementation's, plus a quarter of a rounding step."""
    # In f32, the error of the logits outweighs the roundings that `plain` models.
    step = max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-4)
    smallest = float(ml_dtypes.finfo(actual.dtype).smallest_normal)
    actual = f64(actual)
    assert actual.shape == exact.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    actual, exact, plain = (np.nan_to_num(x) for x in (actual, exact, plain))
    error, plain_error, size = (np.linalg.norm(x, axis=-1) for x in (actual - exact, plain - exact, exact))
    bound = 2 * plain_error + step / 4 * size + smallest * (size > 0) * exact.shape[-1] ** 0.5
    assert (error <= bound).all(), (
        f"{(error > bound).sum()} rows of {error.size}, by up to {(error - bound).max()}"
    )


def assert_lse_close(actual, exact):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(f64(actual), exact, rtol=2e-5, atol=2e-5)


def assert_within_limits(actual, exact, absolute, relative, dissimilarity):
    """The three limits of FlashMLA's tests."""
    actual = f64(actual)
    error = np.abs(actual - exact)
    assert ((error < absolute) | (error < relative * np.abs(exact))).all()
    assert 1 - 2 * np.vdot(actual, exact) / (np.vdot(actual, actual) + np.vdot(exact, exact)) < dissimilarity
