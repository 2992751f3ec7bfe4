"""`prefill` and `decode`: their options, their caches, and requests that are wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.layer_cases import (
    CONFIGS,
    DENSE,
    LOCAL,
    PAGE_SIZE,
    PAGES,
    SPARSE,
    assert_close,
    in_chunks,
    normal,
    random_layer,
    reference,
    serve,
)

from jax_mla.nnx import IndexerConfig, MLAConfig, QueryScaling
from jax_mla.nnx._choice import prefills_under_mask

X = normal(3, 12, 16)
TABLE = np.array([[5, 0, 3], [1, 6, 2], [9, 8, 4]])
CHUNKS = ([5, 0, 3], [1, 7, 0], [3, 1, 4], [3, 0, 5], [0, 4, 0])
each_way = pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("dense", "prefill"),
        ("dense", "decode"),
        ("local", "prefill"),
        ("local", "decode"),
        ("sparse", "prefill"),
    ],
)


def empty_cache(layer, **options):
    return layer.init_cache(PAGES, PAGE_SIZE, **options)


@each_way
def test_ragged_chunks_over_a_cached_context(kind, method):
    layer = random_layer(CONFIGS[kind])
    assert_close(in_chunks(method, layer, X, empty_cache(layer), TABLE, CHUNKS)[0], layer(X))


def three_requests(layer, method, lengths=(3, 3, 3), boundaries=(0, 3, 6, 9), table=TABLE):
    """The outputs, and the pages that were written."""
    x, cache = X[:, :3].reshape(9, -1), empty_cache(layer)
    if method == "batch":
        out, cache = layer.decode(X[:, :3], cache, table, lengths)
    else:
        out, cache = serve(method, layer, x, cache, table, lengths, boundaries)
    written = sum(np.asarray(array).any(axis=(1, 2, 3)) for array in jax.tree.leaves(cache))
    return np.asarray(out).reshape(3, 3, -1), set(np.flatnonzero(written))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("dense", "prefill"),
        ("dense", "decode"),
        ("dense", "batch"),
        ("sparse", "prefill"),
        ("sparse", "decode"),
        ("sparse", "batch"),
    ],
)
def test_a_wrong_request_gets_nan_and_harms_no_other(kind, method):
    layer = random_layer(CONFIGS[kind])
    expected = np.asarray(layer(X))[::2, :3]
    # The middle request's spare entry names a page that is not its own.
    padded, stray = (np.array([TABLE[0], row, TABLE[2]]) for row in ([1, 6, 15], [PAGES, 6, 2]))
    cases = [
        ({"lengths": [3, n, 3], "table": padded}, set()) for n in (-1, 13, -(2**31), 2**31 - 1, 2**32 + 3)
    ]
    cases += [({"table": stray}, set()), ({"table": stray, "lengths": [3, 8, 3]}, {6})]
    for options, own_pages in cases:
        out, written = three_requests(layer, method, **options)
        assert np.isnan(out[1]).all(), options
        assert_close(out[::2], expected)
        assert written == {5, 9} | own_pages, options


@each_way
def test_wrong_boundaries_harm_no_other_request(kind, method):
    layer = random_layer(CONFIGS[kind])
    expected = np.asarray(layer(X))[:, :3]
    out, written = three_requests(layer, method, boundaries=[0, 3, 6, 0])
    assert_close(out[:2], expected[:2])
    assert written == {5, 1}
    out, written = three_requests(layer, method, boundaries=[0, 3, 0, 0])
    assert_close(out[0], expected[0])
    assert written == {5}
    for boundaries in ([0, 3, 2, 9], [0, 3, 3, 10]):
        out, written = three_requests(layer, method, [3, 3, 7], boundaries)
        assert_close(out[0], expected[0])
        assert np.isnan(out[1:]).all()
        assert written == {5}


def test_which_way_a_sparse_layer_prefills():
    assert prefills_under_mask(SPARSE, 4, 9, 24, 12, 5) and prefills_under_mask(SPARSE, 4, 9, 9, 9, 5)
    assert not prefills_under_mask(SPARSE, 4, 9, 4096, 12, 5)
    for heads in (16, 128):
        assert prefills_under_mask(MLAConfig(), heads, 8192, 8192, 8192, 2048)
        assert not prefills_under_mask(MLAConfig(), heads, 8192, 65536, 65536, 2048)
        assert not prefills_under_mask(MLAConfig(), heads, 16, 4096, 4096, 2048)


def test_a_sparse_layer_that_gathers_in_prefill():
    layer = random_layer(SPARSE)
    assert_close(
        in_chunks("prefill", layer, X, empty_cache(layer), TABLE, CHUNKS, max_keys=4096)[0], layer(X)
    )


def test_under_a_mask_requests_stay_apart_and_those_without_room_get_nan():
    layer, x = random_layer(SPARSE), X[:, :3].reshape(9, -1).copy()
    x[:3] = np.nan
    options = {"max_keys": 9, "return_indices": True}
    out, _, chosen = layer.prefill(x, empty_cache(layer), TABLE, [3, 3, 4], [0, 3, 6, 9], **options)
    assert np.isnan(out[:3]).all() and np.isnan(out[6:]).all()
    assert_close(out[3:6], layer(X)[1, :3])
    np.testing.assert_array_equal(chosen[5], [0, 1, 2, -1, -1])


def test_a_request_longer_than_max_keys_leaves_the_room_to_others():
    layer = random_layer(DENSE)
    x = X[:, :3].reshape(9, -1)
    out = np.asarray(layer.prefill(x, empty_cache(layer), TABLE, [12, 3, 3], [0, 3, 6, 9], max_keys=6)[0])
    assert np.isnan(out[:3]).all()
    assert_close(out[3:].reshape(2, 3, -1), layer(X)[1:, :3])


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_a_window_at_far_positions_needs_only_its_own_pages(method):
    layer = random_layer(dataclasses.replace(LOCAL, query_scaling=QueryScaling(0.1, 8192)))
    first, table = 131064, np.full((1, 32770), -1)
    table[0, first // PAGE_SIZE :][:3] = TABLE[0]
    # The first four tokens only fill the window.
    _, cache = layer.decode(X[:1, :4], empty_cache(layer), table, [first + 4])
    out, _ = serve(method, layer, X[0, 4:], cache, table, [first + 12], [0, 8], max_keys=12)
    assert_close(out, layer(X[:1], positions=first + np.arange(12)[None])[0, 4:])


PARENTS = [-1, 0, 0, 1, 2]
TREE = np.linalg.inv(np.eye(5) - (np.array(PARENTS)[:, None] == np.arange(5))) > 0.5


@pytest.mark.parametrize("ragged", [False, True])
def test_each_draft_sees_its_own_branch(ragged):
    layer = random_layer(DENSE)
    _, cache = layer.decode(X[:, :3], empty_cache(layer), TABLE, [3, 3, 3])
    if ragged:
        drafts, tree = np.concatenate([X[0, 3:5], X[2, 3:8]]), np.concatenate([TREE[:2], TREE])
        out = layer.decode(drafts, cache, TABLE, [5, 3, 8], cu_seqlens_q=[0, 2, 2, 7], tree_mask=tree)[0][2:]
    else:
        out = layer.decode(X[:, 3:8], cache, TABLE, [8, 8, 8], tree_mask=np.stack([TREE] * 3))[0][2]
    branches = [np.concatenate([X[2, :3], X[2, 3:8][ancestors]]) for ancestors in TREE]
    assert_close(out, np.stack([reference(layer, branch)[0][-1] for branch in branches]))


def test_copying_rows_moves_the_indexers_keys_too():
    layer = random_layer(dataclasses.replace(SPARSE, indexer=IndexerConfig(16, 128, 5)))
    _, cache = layer.decode(X, empty_cache(layer, kv_format="fp8"), TABLE, [12, 12, 12])
    moved = cache.copy_rows(np.arange(PAGES * PAGE_SIZE), np.roll(np.arange(PAGES * PAGE_SIZE), -PAGE_SIZE))
    for before, after in zip(cache, moved, strict=True):
        np.testing.assert_array_equal(after.view(np.uint8), np.roll(before.view(np.uint8), 1, axis=0))


@pytest.mark.parametrize("config", [SPARSE, LOCAL])
def test_trees_are_refused_where_other_branches_would_count(config):
    layer = random_layer(config)
    with pytest.raises(ValueError, match="as one chain"):
        layer.decode(X[:, :5], empty_cache(layer), TABLE, [5, 5, 5], tree_mask=np.stack([TREE] * 3))


@pytest.mark.parametrize("options", [{"shared_prefix_len": 4}, {"enable_batch_invariant": True}], ids=str)
def test_options_that_change_only_rounding(options):
    layer, x, table = random_layer(DENSE), X.copy(), TABLE.copy()
    x[:, :4], table[:, 0] = x[0, :4], table[0, 0]
    _, cache = layer.decode(x[:1, :4], empty_cache(layer), table[:1], [4])
    step = lambda **options: layer.decode(x[:, 4:6], cache, table, [6, 6, 6], **options)[0]
    assert_close(step(**options), layer(x)[:, 4:6])
    assert str(jax.make_jaxpr(lambda: step(**options))()) != str(jax.make_jaxpr(step)())


def test_given_indices_stop_at_the_tokens_own_position():
    layer = random_layer(SPARSE)
    indices = np.tile([0, -1, 11, 2, 12], (3, 12, 1))
    out, _ = layer.decode(X, empty_cache(layer), TABLE, [12, 12, 12], indices=indices)
    visible = np.tril(np.tile(np.isin(np.arange(12), [0, 2, 11]), (12, 1)))
    assert_close(out[1], reference(layer, X[1], None, visible)[0])


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_scale_of_an_fp8_cache(method):
    layer = random_layer(DENSE)
    # These latents would saturate without a scale.
    layer.kv_norm.scale[...] *= 2048
    for expansion in (layer.k_up, layer.v_up):
        expansion.kernel[...] /= 2048
    cache = empty_cache(layer, kv_format="fp8")
    assert_close(
        in_chunks(method, layer, X, cache, TABLE, CHUNKS, max_keys=32, kv_scale=8.0)[0], layer(X), 0.15
    )


@pytest.mark.parametrize(
    ("kv_format", "kv_rank", "limit"),
    [
        ("v32_no_rope", 448, 0.1),
        ("V41", 448, 0.1),
        ("v41_fp4", 448, 0.4),
    ],
)
def test_the_layer_can_use_each_packed_cache_that_it_makes(kv_format, kv_rank, limit):
    layer = random_layer(dataclasses.replace(DENSE, kv_rank=kv_rank, rope_dim=64))
    layer.k_up.kernel[...] /= 8
    cache = empty_cache(layer, kv_format=kv_format)
    prefilled, cache = layer.prefill(X[0, :8], cache, TABLE[:1], [8], [0, 8], max_keys=8)
    decoded, _ = layer.decode(X[:1, 8:], cache, TABLE[:1], [12])
    assert_close(np.concatenate([prefilled, decoded[0]]), reference(layer, X[0])[0], limit)


def test_caches_that_the_layer_could_not_use_are_refused():
    layer = random_layer(DENSE, jnp.bfloat16)
    with pytest.raises(ValueError, match="cannot hold the layer's bfloat16"):
        empty_cache(layer, kv_format="fp16")
    with pytest.raises(ValueError, match="dim of 512"):
        empty_cache(layer, kv_format="v41")
    with pytest.raises(TypeError, match="init_cache"):
        random_layer(SPARSE).decode(X, empty_cache(layer), TABLE, [12, 12, 12])
