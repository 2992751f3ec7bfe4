import os

# Parallel workers share one GPU, so they must give memory back. With no pool, stray reads fault sooner.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
# Tests are bound by compile time, not by tuned products.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

from jax_mla._cuda import extension  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

ON_HOPPER = any(device.compute_capability == "9.0" for device in extension.nvidia_devices())


def pytest_generate_tests(metafunc):
    # On Hopper, kernels that fail to load are failures, not skips.
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("implementation", ["xla", "cuda"] if ON_HOPPER else ["xla"])


@pytest.fixture
def hopper():
    if not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def gpu():
    if not extension.nvidia_devices():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def built_extension():
    if os.environ.get("JAX_MLA_CUDA") == "0":
        pytest.skip("needs the CUDA extension")
