"""Inputs that strain an online softmax. Standard normal ones give logits with a spread of 1."""

from typing import Literal

import torch

Logits = Literal["normal", "sharp", "rising"]

_SHARP_SPREAD = 6
_RISE = 20
_RAMP_QUERY = 16  # Splits the ramp's size about evenly between queries and keys.


def shape_logits(logits: Logits, q: torch.Tensor, keys: torch.Tensor, progress: torch.Tensor) -> None:
    """Changes `q` and `keys` in place. `progress` runs from 0 at a sequence's first key to 1 at its last."""
    if logits == "sharp":
        q *= _SHARP_SPREAD
    elif logits == "rising":
        q[..., -1] = _RAMP_QUERY
        keys[..., -1] = progress * (_RISE * q.shape[-1] ** 0.5 / _RAMP_QUERY)
