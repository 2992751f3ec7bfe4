"""The fused steps under every transform. `vmap` and derivatives take the portable path."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from jax_mla._cache import op as cache_op
from jax_mla._cache import xla as cache_xla
from jax_mla._cache.call import WriteOperands
from jax_mla._cache.formats import Format
from jax_mla._core.axes import Axes
from jax_mla._core.backend import Backend, on_backend, require_platform
from jax_mla._core.mesh import may_be_sharded, vary_like, vary_together
from jax_mla._core.operands import Results
from jax_mla._core.sharding import distribute
from jax_mla._fused import cuda, xla
from jax_mla._fused.call import ExpandOperands, ProjectionOperands, ProjectionSettings
from jax_mla._fused.shards import Group, on_shards

_Steps = Callable[[tuple[Any, ...]], Results]
"""From a tuple of operands to a result for each."""


def _mapped_portably(backend: Backend, kernel: _Steps, portable: _Steps) -> _Steps:
    def varying(steps: _Steps) -> Any:
        return lambda group: tuple(
            map(vary_like, steps(group), (own.replace(prefetch=None) for own in group))
        )

    run = custom_vmap(
        on_backend(backend, varying(lambda group: kernel(vary_together(group))), varying(portable))
    )

    @run.def_vmap
    def _(size: int, in_batched: list[Any], group: Any) -> tuple[Results, tuple[bool, ...]]:
        in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(in_batched))
        return jax.vmap(varying(portable), in_axes, axis_size=size)(group), (True,) * len(group)

    return run


def _derived_portably(backend: Backend, steps: _Steps, portable: _Steps) -> _Steps:
    derived = jax.custom_jvp(lambda group: tuple(require_platform(backend, x) for x in steps(group)))
    derived.defjvp(lambda primals, tangents: jax.jvp(portable, primals, tangents))
    return derived


def _step_by_step(
    group: Group,
    settings: tuple[ProjectionSettings, ...],
    write: Callable[[WriteOperands, Format], jax.Array],
) -> Results:
    def finish(operands: ProjectionOperands, settings: ProjectionSettings) -> jax.Array:
        rows, kv_format = xla.finished_rows(operands, settings), settings.kv_format
        if operands.cache is None or operands.slots is None or kv_format is None:
            return rows
        written = WriteOperands(cache=operands.cache, scale=operands.scale, nope=rows, slots=operands.slots)
        return write(jax.lax.stop_gradient(written) if kv_format.is_quantised else written, kv_format)

    return tuple(map(finish, group, settings))


def _launch(group: Group, settings: tuple[ProjectionSettings, ...], backend: Backend) -> Results:
    on_device = _mapped_portably(
        backend,
        functools.partial(cuda.finish_projections, settings=settings),
        functools.partial(_step_by_step, settings=settings, write=cache_xla.write_rows),
    )
    if not may_be_sharded(group):
        return on_device(group)

    if any(own.cache is not None and own.cache.shape[2] > 1 for own in group):
        return _step_by_step(group, settings, cache_op.write_rows)  # XLA divides kv heads well by itself.
    return on_shards(on_device, tuple(map(xla.pooled, group)), settings)  # Members may lie on any shard.


def _launches(
    group: Group, settings: tuple[ProjectionSettings, ...], backends: tuple[Backend, ...]
) -> Iterator[list[int]]:
    """Which projections go together. They share a 16-bit dtype, and on a mesh a layout."""
    dtypes_differ = len(set().union(*map(cuda.narrow_dtypes, group, settings))) > 1
    on_mesh, alike = may_be_sharded(group), collections.defaultdict(list)
    for i, (own, backend) in enumerate(zip(group, backends, strict=True)):
        tokens, heads = own.tokens_and_heads()
        is_alone = dtypes_differ or (on_mesh and (heads > 1 or own.k_up is not None))
        alike[backend, i if is_alone else None, tokens if on_mesh else None].append(i)
    for members in alike.values():
        yield from (
            members[i : i + cuda.MOST_PROJECTIONS] for i in range(0, len(members), cuda.MOST_PROJECTIONS)
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def finish_projections(
    group: Group, settings: tuple[ProjectionSettings, ...], backends: tuple[Backend, ...]
) -> Results:
    results: dict[int, jax.Array] = {}
    for members in _launches(group, settings, backends):
        own, backend = tuple(settings[i] for i in members), backends[members[0]]
        steps: _Steps = functools.partial(_step_by_step, settings=own, write=cache_op.write_rows)
        if backend != "xla":
            steps = _derived_portably(
                backend, functools.partial(_launch, settings=own, backend=backend), steps
            )
        results.update(zip(members, steps(tuple(group[i] for i in members)), strict=True))
    return tuple(results[i] for i in range(len(group)))


@functools.partial(jax.jit, static_argnums=1)
def expand_values(operands: ExpandOperands, backend: Backend) -> jax.Array:
    if backend == "xla":
        return xla.expand_values(operands)
    kernel, portable = (lambda group, f=path.expand_values: (f(*group),) for path in (cuda, xla))
    on_device = _mapped_portably(backend, kernel, portable)
    axes = Axes.of(operands, ["tokens heads dim"], "tokens heads")
    distributed = distribute(lambda operands, _: on_device((operands,)), axes, "expand")
    return _derived_portably(backend, lambda group: distributed(*group), portable)((operands,))[0]
