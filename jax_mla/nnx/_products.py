"""A serving step's products, in the form in which XLA reads their weights fastest."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

import jax_mla

_MOST_TOKENS = 256
"""With more, arithmetic bounds a product, and not the reading of its weights."""
_JOINED_COLUMNS = 64
"""XLA reads joined matrices in place if they meet at multiples of this. Otherwise it would copy them."""
_MOST_JOINED = 4
"""It would also copy them if there were more."""
_MOST_COLUMNS = 48_000
"""Of all partial sums together. With this many, a product fills the GPU."""


def _terms(tokens: int, inputs: int, outputs: int) -> int:
    """Into how many parts the inner axis is cut, so that a product of few tokens fills the GPU."""
    most = min(inputs // max(256, 6 * tokens), _MOST_COLUMNS // outputs)
    return math.gcd(2 ** (max(most, 1).bit_length() - 1), inputs)


def _is_whole(layer: Any, x: jax.Array, by_head: bool) -> bool:
    """Whether no mesh can divide the tokens, or the columns of matrices `by_head`."""
    sharding, current = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    meshes = [current, sharding.mesh, jax.typeof(layer.output.kernel[...]).sharding.mesh]
    dividing = {axis for mesh in meshes for axis in mesh.auto_axes if mesh.shape[axis] > 1}
    if by_head:
        return not dividing and not any(mesh.explicit_axes for mesh in meshes)
    return not any(sharding.spec) and dividing <= set(jax.tree.leaves(layer.mesh_axes.heads))


def at_least_two(tokens: jax.Array) -> jax.Array:
    """Takes a lone token twice. For a batch of products with one row, XLA would transpose the weights."""
    return jnp.broadcast_to(tokens, (2, *tokens.shape[1:])) if len(tokens) == 1 else tokens


def products(layer: Any, x: jax.Array, modules: dict[str, Any], by_head: bool = False) -> dict[str, Any]:
    """Applies linear modules to `x [tokens, inputs]`. The results are for `jax_mla.Projection`.

    For few tokens they are columns of one product, whose partial sums the next kernel adds up.
    """
    if len(x) > _MOST_TOKENS:
        # XLA would merge the products by copying their weights, and then copy the results apart.
        return {name: module(x := jax.lax.optimization_barrier(x)) for name, module in modules.items()}
    if len(items := list(modules.items())) > _MOST_JOINED:
        # Without the barrier, XLA would merge the two products.
        rest = products(layer, jax.lax.optimization_barrier(x), dict(items[_MOST_JOINED:]), by_head)
        return products(layer, x, dict(items[:_MOST_JOINED]), by_head) | rest
    kernels = [module.kernel[...] for module in modules.values()]
    widths = [math.prod(kernel.shape[1:]) for kernel in kernels]
    (tokens, inputs), starts = x.shape, [0, *itertools.accumulate(widths[:-1])]
    if (
        tokens == 0
        or any(start % _JOINED_COLUMNS for start in starts)
        or any(module.use_bias for module in modules.values())
        or not _is_whole(layer, x, by_head)
    ):
        return {name: module(x) for name, module in modules.items()}

    dtype, terms = layer.dtype, _terms(tokens, inputs, sum(widths))
    needs_f32 = terms > 1 or any(module.preferred_element_type for module in modules.values())
    wide = jnp.float32 if needs_f32 and dtype != jnp.float64 else dtype

    left = at_least_two(x.astype(dtype).reshape(tokens, terms, -1))  # A copy ends up as spare columns.

    def times(matrix: jax.Array) -> jax.Array:
        return jnp.einsum(
            "tsi,sio->sto", left, matrix.reshape(terms, -1, matrix.shape[1]), preferred_element_type=wide
        )

    # Only on a GPU does joining the matrices cost nothing.
    joint = jax.lax.platform_dependent(
        *(kernel.astype(dtype).reshape(inputs, -1) for kernel in kernels),
        cuda=lambda *matrices: times(jnp.concatenate(matrices, axis=1)),
        default=lambda *matrices: jnp.concatenate([times(matrix) for matrix in matrices], axis=2),
    ).reshape(terms, tokens, -1)
    return {
        name: jax_mla.Columns(joint, start, kernel.shape[1:])
        for name, start, kernel in zip(modules, starts, kernels, strict=True)
    }


def norm_of(module: Any, gain: float = 1.0) -> jax_mla.Norm:
    """Describes an `nnx.RMSNorm`, or an `nnx.LayerNorm`, which has a bias."""
    weight, bias = (
        None if (p := getattr(module, name, None)) is None else p[...] for name in ("scale", "bias")
    )
    return jax_mla.Norm(weight, bias, module.epsilon, centred=bias is not None, gain=gain)


def finish(layer: Any, projections: dict[str, jax_mla.Projection], upcoming: Any = None) -> dict[str, Any]:
    """One kernel for them all. `upcoming` is a linear module whose weights it prefetches."""
    prefetch = None if upcoming is None else upcoming.kernel[...]
    results = jax_mla.finish_projections(
        *projections.values(), prefetch=prefetch, implementation=for_fused_steps(layer)
    )
    return dict(zip(projections, results, strict=True))


def for_fused_steps(layer: Any) -> Any:
    """Sizes that their kernels cannot take are no reason to refuse `implementation="cuda"`."""
    return "xla" if layer.implementation == "xla" else None
