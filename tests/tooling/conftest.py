import sys
from pathlib import Path

# For `tools` and `benchmarks`. It goes last, so that the installed jax_mla, with its kernels, is still found.
sys.path.append(str(Path(__file__).parents[2]))
