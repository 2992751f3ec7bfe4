"""Typed pytrees for the arrays of a call.

Each operation declares its operands once, in its `call` module. An operand's name is also its name in the
kernel's handler, and its axes give its labels for sharding and `vmap`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

Results = tuple[jax.Array, ...]


def operand(dtype: Any, axes: str, *, default: Any = dataclasses.MISSING) -> Any:
    """`dtype` may be a kind, such as `jnp.floating`. `axes` are names, separated by spaces."""
    return dataclasses.field(default=default, metadata={"dtype": dtype, "axes": axes})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(operand,))
class Operands:
    """A subclass is a frozen dataclass and a pytree. An operand that a call lacks is None."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls))

    def _fields(self) -> tuple[dataclasses.Field, ...]:
        return dataclasses.fields(self)  # type: ignore[arg-type]

    def arrays(self) -> dict[str, jax.Array]:
        """The operands that are present, in the order of their declaration."""
        return {f.name: x for f in self._fields() if (x := getattr(self, f.name)) is not None}

    def replace(self, **changes: jax.Array | None) -> Self:
        return type(self)(**self.arrays() | changes)

    def declared_axes(self) -> dict[str, str]:
        """The axes of every operand, present or not. Those that are present must match their declaration."""
        arrays = self.arrays()
        for field in self._fields():
            dtype, axes, array = field.metadata["dtype"], field.metadata["axes"], arrays.get(field.name)
            if array is not None and not (
                jnp.issubdtype(array.dtype, dtype) and array.ndim == len(axes.split())
            ):
                found = f"{type(self).__name__}.{field.name} is {array.dtype}{list(array.shape)}"
                raise TypeError(f"{found}, but declared as {dtype.__name__}[{axes}].")
        return {field.name: field.metadata["axes"] for field in self._fields()}

    def check_sizes(self) -> None:
        """Refuses sizes that the kernels cannot index. It runs again whenever `vmap` makes them larger."""


OperandsT = TypeVar("OperandsT", bound=Operands)
Operation = Callable[[OperandsT], Results]
