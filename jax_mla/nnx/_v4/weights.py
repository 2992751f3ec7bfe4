"""A layer's weights: their names in checkpoints, and the axes that a mesh divides."""

from collections.abc import Container
from typing import Any

from jax_mla.nnx._checkpoint import Stored
from jax_mla.nnx._sharding import WeightAxes

MARKERS = ("o_a_proj.weight", "wo_a.weight")
"""The names of a tensor that only these layers have."""

WEIGHT_AXES: WeightAxes = {
    "q_down.kernel": ("fsdp", None),
    "q_up.kernel": ("fsdp", "heads", None),
    "kv_down.kernel": ("fsdp", None),
    "sinks": ("heads",),
    "output_down.kernel": (None, "heads", "fsdp"),
    "output.kernel": ("heads", None, "fsdp"),
    "compressor.values.kernel": ("fsdp", None, None),
    "compressor.gates.kernel": ("fsdp", None, None),
    "indexer.query.kernel": ("fsdp", None, None),
    "indexer.head_weights.kernel": ("fsdp", None),
    "indexer.compressor.values.kernel": ("fsdp", None, None),
    "indexer.compressor.gates.kernel": ("fsdp", None, None),
}


def stored_tensors(layer: Any, present: Container[str] = ()) -> dict[str, Stored]:
    """Each tensor under that of its names which is `present`, or else under its name in `transformers`."""
    # The second name is DeepSeek's own, or the one that save_pretrained writes.
    table: dict[tuple[str, str], Stored] = {
        ("q_a_proj.weight", "wq_a.weight"): Stored([layer.q_down.kernel]),
        ("q_a_norm.weight", "q_norm.weight"): Stored([layer.q_norm.scale]),
        ("q_b_proj.weight", "wq_b.weight"): Stored([layer.q_up.kernel]),
        ("kv_proj.weight", "wkv.weight"): Stored([layer.kv_down.kernel]),
        ("kv_norm.weight", "norm.weight"): Stored([layer.kv_norm.scale]),
        ("sinks", "attn_sink"): Stored([layer.sinks]),
        ("o_a_proj.weight", "wo_a.weight"): Stored([layer.output_down.kernel]),
        ("o_b_proj.weight", "wo_b.weight"): Stored([layer.output.kernel], 2),
    }
    if layer.compressor:
        table |= _of_compressor(layer.compressor, "compressor", "compressor")
    if indexer := layer.indexer:
        table |= _of_compressor(indexer.compressor, "compressor.indexer", "indexer.compressor")
        table["compressor.indexer.q_b_proj.weight", "indexer.wq_b.weight"] = Stored([indexer.query.kernel])
        table["compressor.indexer.scorer.weights_proj.weight", "indexer.weights_proj.weight"] = Stored(
            [indexer.head_weights.kernel]
        )
    return {
        next((name for name in names if name in present), names[0]): stored for names, stored in table.items()
    }


def _of_compressor(compressor: Any, name: str, original: str) -> dict[tuple[str, str], Stored]:
    return {
        (f"{name}.kv_proj.weight", f"{original}.wkv.weight"): Stored([compressor.values.kernel]),
        (f"{name}.gate_proj.weight", f"{original}.wgate.weight"): Stored([compressor.gates.kernel]),
        (f"{name}.position_bias", f"{original}.ape"): Stored([compressor.position_bias], 0),
        (f"{name}.kv_norm.weight", f"{original}.norm.weight"): Stored([compressor.norm.scale]),
    }
