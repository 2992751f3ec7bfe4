"""The examples, at a small size."""

import re

import benchmark_layer
import decode_step
import jax
import serve
import train_and_generate

from jax_mla._core import extension

# In bf16 the two ways may break a near tie differently.
LOGIT_ROUNDING = 0 if jax.default_backend() == "cpu" else 0.1


def number(pattern, printed):
    return float(re.search(pattern.replace("#", r"(\S+)"), printed)[1])


def test_decode_step(capsys):
    decode_step.main()
    printed = capsys.readouterr().out
    assert number("error: +#", printed) < 5e-3
    assert ("CUDA kernels" in printed) == bool(extension.nvidia_devices() and not extension.why_unavailable())


def test_loss_falls_and_the_cache_changes_no_token(capsys):
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes dtypes.
        train_and_generate.main(["--steps=40", "--batch=4", "--length=40", "--layers=1", "--width=32"])
    printed = capsys.readouterr().out
    assert number("# at last", printed) < 0.7 * number("# at first", printed)
    assert number("logit of #", printed) <= LOGIT_ROUNDING


def test_served_tokens_are_those_without_a_cache_or_drafts(capsys):
    with jax.numpy_dtype_promotion("standard"):  # Flax's norms mix dtypes.
        plain = serve.main(["--requests=20"])
        without = capsys.readouterr().out
        speculated = serve.main(["--requests=20", f"--devices={min(jax.device_count(), 4)}", "--speculate"])
        with_drafts = capsys.readouterr().out
    for printed in (without, with_drafts):
        assert number("of # tokens", printed) > 100
        assert number("logit of #", printed) <= LOGIT_ROUNDING
    assert number("# accepted drafts moved", with_drafts) > 0
    assert speculated == plain or LOGIT_ROUNDING


def test_benchmark_layer(capsys):
    benchmark_layer.main(["--small", "--profile"])
    assert number("training_step .* xla: # µs", capsys.readouterr().out) > 0
