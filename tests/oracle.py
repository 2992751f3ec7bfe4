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


def decode(q, cache, table, lengths, dim_v, scale=None, causal=False, sink=None, round_to=None):
    q, cache = f64(q), np.asarray(cache)
    batch, q_len, heads, dim = q.shape
    pages, page_size, kv_heads, _ = cache.shape
    table = np.arange(batch)[:, None] if table is None else np.asarray(table)
    out, lse = np.full((batch, q_len, heads, dim_v), np.nan), np.full((batch, heads, q_len), np.nan)
    for request, length in enumerate(map(int, np.asarray(lengths))):
        if not 0 <= length <= table.shape[1] * page_size:
            continue
        keys = np.arange(length)
        page = table[request, keys // page_size]
        if ((page < 0) | (page >= pages)).any():
            continue
        rows = f64(cache[page, keys % page_size])
        visible = keys <= np.arange(length - q_len, length)[:, None] if causal else True
        for kv_head, group in enumerate(np.split(np.arange(heads), kv_heads)):
            part, lse[request, group] = attend(
                q[request][:, group].swapaxes(0, 1),
                rows[:, kv_head, :dim],
                rows[:, kv_head, :dim_v],
                visible,
                dim**-0.5 if scale is None else scale,
                None if sink is None else np.asarray(sink)[group],
                round_to,
            )
            out[request][:, group] = part.swapaxes(0, 1)
    return out, np.where(lse == -np.inf, np.inf, lse)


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
