"""Random cases of every operation, junk in every integer input, repeats, and threads."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import indexer_cases as indexer
from support import sparse_cases as sparse
from support import top_k_cases as top_k
from support import training_cases as training
from support.decode_cases import assert_same_bits, check_ragged, make_case, pack, spoil_unseen
from support.format_oracle import BF16, DIMS, E4M3, quantise
from support.prefill_cases import batched_case, varlen_case

import jax_mla

LATENT_DIMS = [(576, 512), (512, 512), (320, 256), (288, 256)]


class Draw:
    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, most, count=None):
        """From 0 up, with small sizes as likely as large ones."""
        sizes = np.expm1(self.random.uniform(0, np.log1p(most), count)).round().astype(int)
        return sizes.tolist()

    def some(self, **options):
        return {name: value for name, value in options.items() if self.random.random() < 0.35}

    def masks(self):
        return self.some(causal=True, window=1 + self.size(500), chunk=1 + self.size(500))


def dense_decode(draw, implementation):
    batch, q_len, kv_heads = 1 + draw.size(8), 1 + draw.size(12), draw(1, 1, 1, 2)
    heads = kv_heads * draw(1, 2, 5, 16, 20, 32, 40, 64, 128)
    shape = {"dims": draw(*LATENT_DIMS), "page_size": draw(1, 7, 16, 64), "dtype": draw(BF16, np.float16)}
    case = make_case(
        draw.size(3000, batch), q_len=q_len, heads=heads, kv_heads=kv_heads, seed=draw.seed, **shape
    )
    tree = draw.random.random((batch, q_len, q_len)) < 0.6
    masks = draw.masks() | draw.some(cache_starts=np.array(draw.size(400, batch)), tree_mask=tree)
    options = masks | draw.some(attn_sink=draw.random.normal(5, 5, heads), enable_batch_invariant=True)
    if draw(True, False):
        boundaries = np.cumsum(draw.random.integers(0, q_len + 1, batch + 1))
        check_ragged(implementation, case, boundaries, tokens=boundaries[-1] + draw(0, 3), **options)
    else:
        spoil_unseen(case, **masks).check(implementation, *draw((), case.plan()), **options)


def sparse_attention(draw, implementation):
    batch, heads, is_prefill = 1 + draw.size(12), draw(1, 5, 16, 20, 64, 100, 128), draw(True, False, False)
    leading, kv_format = (
        (batch, 1 if is_prefill else draw(1, 2, 3)),
        draw("bf16", "fp16", *([] if is_prefill else DIMS)),
    )

    def keys(seed):
        topk = 1 + draw.size(1500)
        lengths, skipped = draw(None, draw.size(topk + 9, batch)), draw(0, 0.1, 0.9)
        return sparse.make_keys(
            (*leading, topk), kv_format, None, draw(1, 2, 53, 64), lengths, skipped=skipped, seed=seed
        )

    sources = [keys(seed) for seed in range(1 if is_prefill else draw(1, 2))]
    q, sink = sparse.make_q(sources[0], heads), draw(None, draw.random.normal(5, 5, heads))
    results = (sparse.prefill if is_prefill else sparse.decode)(implementation, q, *sources, sink=sink)
    sparse.assert_matches(results, q, *sources, sink=sink)


def dense_prefill(draw, implementation):
    kv_heads, count = draw(1, 2, 3), 1 + draw.size(4)
    dims = draw((192, 128), (128, 128), (256, 256), (96, 64))
    shape = {
        "kv_heads": kv_heads,
        "heads": kv_heads * draw(1, 2),
        "dims": dims,
        "dtype": draw(BF16, np.float16),
    }
    if draw(True, False):
        lengths = [[n + 8 for n in draw.size(500, count)] for _ in range(2)]
        case = varlen_case(lengths[0], draw(None, lengths[1]), seed=draw.seed, **shape, **draw.masks())
    else:
        tokens = 16 + draw.size(600)
        tags = draw.some(
            segment_ids=draw.random.integers(0, 3, (count, tokens)),
            positions=draw.random.permuted(np.tile(np.arange(tokens), (count, 1)), axis=1),
        )
        case = batched_case(count, tokens, seed=draw.seed, **shape, **draw.masks(), **tags)
    case.check(implementation, **draw.some(deterministic=True))


def sparse_gradients(draw, implementation):
    sizes = (
        8 + draw.size(12),  # The bound compares worst rows, which takes several.
        draw(1, 5, 64, 65, 128),
        8 + draw.size(500),
        draw(*LATENT_DIMS),
        8 + draw.size(900),
    )
    case = training.make_case(*sizes, dtype=draw(BF16, np.float16), seed=draw.seed)
    case.assert_matches(training.gradients(implementation, *case.arrays()))


def choosing_keys(draw, implementation):
    if draw(True, False):
        width = 1 + draw.size(100000)
        limits = draw.some(starts=np.array(draw.size(width, 10)), ends=width - np.array(draw.size(width, 10)))
        return top_k.check(implementation, top_k.hard_rows(width, draw.seed), 1 + draw.size(3000), **limits)
    batch, q_len = 1 + draw.size(5), 1 + draw.size(20)
    case = indexer.integer_case(
        draw.size(3000, batch), q_len, draw(1, 8, 32, 33, 64), draw(BF16, E4M3), draw.seed
    )
    keys = (
        case.packed(draw(BF16, E4M3))
        if draw(True, False)
        else case.paged(draw(BF16, "index_fp8"), draw(1, 6, 64))
    )
    counts = draw.random.integers(0, q_len + 1, batch)
    case.check_ragged(implementation, keys, counts, tokens=counts.sum() + 2)


OPERATIONS = [dense_decode, dense_decode, sparse_attention, choosing_keys] * 2 + [
    dense_prefill,
    sparse_gradients,
]


@pytest.mark.parametrize("seed", range(1000))
def test_random_case_on_cuda(gpu, seed):
    OPERATIONS[seed % len(OPERATIONS)](Draw(seed), "cuda")


@pytest.mark.parametrize("seed", range(len(OPERATIONS)))
def test_random_case_on_the_portable_path(seed):
    OPERATIONS[seed](Draw(seed), "xla")


def calls(implementation):
    """Each operation as a function of its integer inputs, and right values for those."""
    random, options = np.random.default_rng(0), {"implementation": implementation}
    dense = make_case([700, 90, 300, 5], q_len=5, heads=12, dims=(512, 512), page_size=16)
    cache, packed = np.nan_to_num(dense.cache), quantise(np.nan_to_num(dense.cache), "v4")[0]
    cu_q, slots = np.array([0, 1, 6, 8, 8]), random.integers(0, 1000, (4, 5, 200))
    tokens, tree = pack(dense.q, cu_q, 9, 0), np.ones((9, 5), bool)
    paged = {"block_table": dense.table, "cache_seqlens": dense.lengths}
    cuts, stamp = dense.plan()
    prompt, index = (
        np.nan_to_num(varlen_case([200, 100], tokens=300).q),
        indexer.integer_case([700, 90, 300, 5], 5, 4),
    )
    index_keys, index_cache = index.packed(E4M3), index.paged("index_fp8")
    index_q, index_weights = pack(index.q, cu_q, 9, 0), pack(index.weights, cu_q, 9, 0)

    def decode(q, cache, **fixed):
        def call(block_table=None, cache_seqlens=None, **integers):
            return jax_mla.flash_mla_with_kvcache(
                q, cache, block_table, cache_seqlens, 512, **integers, **fixed, **options
            )

        return call

    def with_gradient(function, x):
        def call(**integers):
            result, pull_back = jax.vjp(lambda x: function(x, **integers), x)
            return result, pull_back(result)

        return call

    def sparse_prefill(q, indices, topk_length):
        rows = cache.reshape(-1, 1, 512)
        out, _, lse = jax_mla.flash_mla_sparse_fwd(q, rows, indices, 0.04, topk_length=topk_length, **options)
        probabilities = jax_mla.sparse_attention_probs(
            q, rows, indices, lse, 0.04, topk_length=topk_length, **options
        )
        return out, probabilities * jax_mla.indexer_scores(q, rows, lse, indices, **options)

    def on_cache(slot_mapping, block_table, cu_seqlens, cache_starts):
        written = jax_mla.concat_and_cache_mla(tokens[:, 0], None, packed, slot_mapping)
        return jax_mla.gather_cache(written, block_table, cu_seqlens, 9, cache_starts=cache_starts)

    def choose(k, **fixed):
        return lambda **integers: jax_mla.lightning_indexer(
            index_q, k, index_weights, 48, **fixed, **integers, **options
        )

    ids, lengths = np.arange(300)[None], np.array([200, 7, 0, 150])
    return {
        "decode": (
            decode(dense.q, cache, causal=True),
            paged | {"tile_scheduler_metadata": cuts, "num_splits": stamp},
        ),
        "ragged": (
            decode(tokens, packed, tree_mask=tree, window=200),
            paged | {"cu_seqlens_q": cu_q, "cache_starts": lengths},
        ),
        "prefix": (decode(dense.q[:, :1], cache), paged | {"shared_prefix_len": np.array(0)}),
        "invariant": (
            decode(tokens, cache, enable_batch_invariant=True, chunk=500),
            paged | {"cu_seqlens_q": cu_q},
        ),
        "sparse": (
            decode(dense.q, packed, extra_k_cache=cache),
            {
                "indices": slots,
                "topk_length": lengths,
                "extra_indices_in_kvcache": slots,
                "extra_topk_length": lengths,
            },
        ),
        "wide sparse": (
            decode(np.tile(dense.q, (1, 1, 8, 1)), packed),
            {"indices": np.tile(slots, 3), "topk_length": 3 * lengths},
        ),
        "sparse prefill": (
            with_gradient(sparse_prefill, dense.q[:, 0]),
            {"indices": slots[:, :1], "topk_length": lengths + 1},
        ),
        "varlen": (
            with_gradient(
                lambda x, **cu: jax_mla.flash_attn_varlen_func(
                    x, x, x, **cu, causal=True, deterministic=True, **options
                ),
                prompt,
            ),
            dict.fromkeys(("cu_seqlens_qo", "cu_seqlens_kv"), np.array([0, 200, 300])),
        ),
        "tags": (
            with_gradient(
                lambda x, **tags: jax_mla.mla_attention(x, x, x, **tags, chunk=70, **options), prompt[None]
            ),
            {"segment_ids": ids // 99, "kv_segment_ids": ids // 99, "positions": ids, "kv_positions": ids},
        ),
        "cache": (
            on_cache,
            {
                "slot_mapping": np.arange(9),
                "block_table": dense.table,
                "cu_seqlens": cu_q,
                "cache_starts": lengths,
            },
        ),
        "top-k": (
            lambda **limits: jax_mla.top_k_indices(top_k.hard_rows(20001)[:4], 99, **limits, **options),
            {"starts": lengths, "ends": 99 * lengths},
        ),
        "packed indexer": (
            choose(index_keys["k"], k_scale=index_keys["k_scale"]),
            {"cu_seqlens_q": cu_q, "cu_seqlens_kv": index_keys["cu_seqlens_kv"]},
        ),
        "paged indexer": (choose(index_cache.pop("k")), index_cache | {"cu_seqlens_q": cu_q}),
    }


CALLS = [
    "decode",
    "ragged",
    "prefix",
    "invariant",
    "sparse",
    "wide sparse",
    "sparse prefill",
    "varlen",
    "tags",
    "cache",
    "top-k",
    "packed indexer",
    "paged indexer",
]
each_call = pytest.mark.parametrize("name", CALLS)


def compiled_call(name, implementation="cuda"):
    function, integers = calls(implementation)[name]
    return jax.jit(lambda integers: jax.tree.leaves(function(**integers))), jax.tree.map(
        lambda x: np.asarray(x, np.int32), integers
    )


@pytest.mark.memcheck
@each_call
def test_junk_integers_do_no_lasting_harm(implementation, name):
    call, integers = compiled_call(name, implementation)
    before, random = jax.device_get(call(integers)), np.random.default_rng(0)
    for spoiled, share in itertools.product([*([key] for key in integers), integers], (0.3, 1)):
        junk = dict(integers)
        for key in spoiled:
            shape = integers[key].shape
            values = random.choice([-(2**31), -1, 0, 2**31 - 1, 2**30, *random.integers(-50, 2000, 5)], shape)
            junk[key] = np.where(random.random(shape) < share, values, integers[key]).astype(np.int32)
        jax.block_until_ready(call(junk))
    assert_same_bits(call(integers), before)


@each_call
def test_1000_repeats_give_the_same_bits(gpu, name):
    call, integers = compiled_call(name)
    first = call(integers := jax.device_put(integers))

    @jax.jit
    def count_differences(count, results):
        return count + sum(
            (x.view(jnp.uint8) != y.view(jnp.uint8)).sum() for x, y in zip(results, first, strict=True)
        )

    differences = jnp.int32(0)
    for _ in range(1000):
        differences = count_differences(differences, call(integers))
    assert differences == 0


def test_calls_from_several_threads(gpu):
    compiled = [compiled_call(name) for name in CALLS]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: jax.device_get(pair[0](pair[1])), compiled * 10))
    for (call, integers), result in zip(compiled * 10, results, strict=True):
        assert_same_bits(result, call(integers))
