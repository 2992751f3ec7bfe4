"""Inputs for the fused steps, and their results in float64 NumPy."""

import math

import ml_dtypes
import numpy as np

import jax_mla
from support.oracle import f64


def normal(*shape, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def rotation(tokens, pairs, *options):
    angles = 3 * normal(tokens, pairs, dtype=np.float32)
    return jax_mla.Rotation(np.cos(angles), np.sin(angles), *options)


def _pooled(pooled):
    ratio, _, dim = pooled.bias.shape
    means = np.zeros((len(pooled.members), dim))
    for mean, members in zip(means, pooled.members, strict=True):
        present = np.flatnonzero((members >= 0) & (members < len(pooled.state)))
        rows = f64(pooled.state)[members[present], present // ratio]
        weights = np.exp(rows[:, dim:] + f64(pooled.bias)[present % ratio, present // ratio])
        mean += (weights / weights.sum(axis=0) * rows[:, :dim]).sum(axis=0)
    return means


def _values(part):
    if isinstance(part, jax_mla.Pooled):
        return _pooled(part)
    if not isinstance(part, jax_mla.Columns):
        return f64(part)
    product = f64(part.product).reshape(-1, *part.product.shape[-2:]).sum(axis=0)
    return product[:, part.start :][:, : math.prod(part.shape)].reshape(-1, *part.shape)


def expected_rows(projection):
    """What a projection without a cache gives, before its last rounding."""
    parts = projection.values if isinstance(projection.values, tuple) else [projection.values]
    first, *rest = map(_values, parts)
    if norm := projection.norm:
        first = first - norm.centred * first.mean(-1, keepdims=True)
        first = first / np.sqrt((first**2).mean(-1, keepdims=True) + norm.epsilon)
        weight, bias = (f64(default if x is None else x) for x, default in ((norm.weight, 1), (norm.bias, 0)))
        first = norm.gain * (first * weight + bias)
    rows = np.concatenate([first, *rest], axis=-1)
    if turn := projection.rotation:
        pairs = turn.cos.shape[1]
        columns = np.arange(2 * pairs) + (0 if turn.leading else rows.shape[-1] - 2 * pairs)
        halves, neighbours = columns.reshape(2, -1), columns.reshape(-1, 2).T
        source = halves if turn.pairing == "halves" else neighbours
        target = neighbours if turn.pairing == "interleaved" else halves
        factor = (f64(turn.cos) + 1j * f64(turn.sin)).reshape(len(rows), *[1] * (rows.ndim - 2), pairs)
        turned = (rows[..., source[0]] + 1j * rows[..., source[1]]) * factor
        rows[..., target[0]], rows[..., target[1]] = turned.real, turned.imag
    if projection.k_up is None:
        return rows
    rounded = f64(rows.astype(projection.dtype or projection.values.dtype))
    return np.einsum("thn,rhn->thr", rounded, f64(projection.k_up))


def assert_rounded(actual, expected):
    """Each row is as near as rounding once to its dtype allows."""
    assert actual.shape == expected.shape
    limit = max(float(ml_dtypes.finfo(actual.dtype).eps) / 2, 1e-6)
    errors = np.linalg.norm(f64(actual) - expected, axis=-1)
    errors /= np.linalg.norm(expected, axis=-1).clip(min=1e-30)
    assert errors.max() <= limit, (errors.max(), np.argwhere(~(errors <= limit))[:8].tolist())
