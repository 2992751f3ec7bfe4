"""Meshes of CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

MESH_KINDS = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return Mesh(np.array(jax.devices("cpu")).reshape(2, 4), ("data", "model"), axis_types=MESH_KINDS[kind])


def place(mesh, arrays, specs):
    return [
        None if x is None else jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(arrays, specs, strict=True)
    ]


COLLECTIVE = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def largest_transfer(compiled):
    """The elements of the largest array that any collective gives."""
    results = re.findall(r"= (.*?)" + COLLECTIVE, compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(result for result, _ in results))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def run_and_list_collectives(function, *arrays):
    compiled = jax.jit(function).lower(*arrays).compile()
    return compiled(*arrays), set(re.findall(COLLECTIVE, compiled.as_text()))
