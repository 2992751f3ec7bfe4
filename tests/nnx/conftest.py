import jax
import pytest


@pytest.fixture(autouse=True)
def true_f32_products():
    with jax.default_matmul_precision("float32"):
        yield
