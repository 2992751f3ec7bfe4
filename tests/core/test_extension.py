"""What Python and the extension must agree on."""

import pytest

import jax_mla
from jax_mla._cache import cuda as cache
from jax_mla._cache.formats import FORMATS, PackedFormat
from jax_mla._core import checks, extension, masks
from jax_mla._decode import cuda as decode
from jax_mla._decode import prefix
from jax_mla._fused import cuda as fused
from jax_mla._indexer import cuda as indexer
from jax_mla._loss import cuda as loss
from jax_mla._prefill import cuda as prefill
from jax_mla._prefill import visibility
from jax_mla._sparse import cuda as sparse


def test_limits(built_extension):
    assert extension.kernels().limits == {
        "slab_columns": extension.SLAB_COLUMNS,
        "run_columns": cache.RUN_COLUMNS,
        "most_projections": fused.MOST_PROJECTIONS,
        "widest_row": fused.WIDEST_ROW,
        "widest_absorbed": fused.WIDEST_ABSORBED,
        "largest_rank": fused.LARGEST_RANK,
        "unbounded": masks.UNBOUNDED,
        "max_keys": checks.MAX_KEYS,
        "listed_narrow_rows": prefix.LISTED_NARROW_ROWS,
        "decode_dims": list(decode.DIMS),
        "prefill_max_dim": prefill.MAX_DIM,
        "gathered_max_dim": sparse.MAX_DIM,
        "gathered_dim_multiple": sparse.DIM_MULTIPLE,
        "top_k_max_width": indexer.MAX_ROW_SCORES,
        "top_k_max_width_sm80": indexer.MAX_ROW_SCORES_SM80,
        "indexer_dim": indexer.DIM,
        "indexer_max_heads": indexer.MAX_HEADS,
        "indexer_tile_keys": indexer.TILE_KEYS,
        "loss_index_dim": loss.INDEX_DIM,
        "loss_max_index_heads": loss.MAX_INDEX_HEADS,
        "loss_tile_queries": loss.TILE_QUERIES,
        "loss_tile_keys": loss.TILE_KEYS,
        "tile_classes": {
            "skipped": visibility.SKIPPED,
            "masked": visibility.MASKED,
            "unmasked": visibility.UNMASKED,
        },
    }


def test_row_layouts(built_extension):
    assert extension.kernels().row_layouts == {
        name: {
            "code_bits": 4 if layout.scale_type == "e4m3" else 8,
            "coded_columns": layout.coded,
            "group_columns": layout.group,
            "scale_type": layout.scale_type,
            "row_bytes": layout.row_bytes,
            "trailer_bytes": layout.trailer_bytes,
        }
        for name, layout in FORMATS.items()
        if isinstance(layout, PackedFormat)
    }


@pytest.mark.parametrize(
    ("scale", "gain"), [(0, 16), (1 / 24, 16), (1 / 16, 16), (0.07, 8), (1, 1), (-3, 0.25)]
)
def test_weight_gain(scale, gain):
    assert sparse.weight_gain(scale) == gain


def test_registering_is_repeatable(built_extension):
    assert jax_mla.register_kernels() is jax_mla.register_kernels() is None


def test_registering_says_why_it_cannot(monkeypatch):
    monkeypatch.setattr(extension, "why_unavailable", lambda: "the driver is too old")
    with pytest.raises(RuntimeError, match="cannot register its kernels: the driver is too old"):
        jax_mla.register_kernels()
