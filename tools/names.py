"""Readable names for kernels."""

import re
import subprocess
from collections.abc import Sequence


def readable(symbols: Sequence[str]) -> list[str]:
    """Such as `prefill::forward<Shape<bf16, 192, 128>>`: only the kernel itself keeps its namespace."""
    names = subprocess.run(["c++filt"], input="\n".join(symbols), capture_output=True, text=True, check=True)
    return [_shorten(name) for name in names.stdout.splitlines()]


def _shorten(name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|jax_mla::", "", name)
    kernel, arguments = re.split(r"(?=[<(])|$", name, maxsplit=1)
    depth = 0
    for end, character in enumerate(arguments):
        if depth == 0 and character == "(":  # The function's parameters follow.
            arguments = arguments[:end]
            break
        depth += {"<": 1, ">": -1}.get(character, 0)
    arguments = re.sub(r"\w+::| (?=>)", "", arguments)
    return kernel + arguments.replace("__nv_bfloat16", "bf16").replace("__half", "fp16")
