#include "indexer/scores.cuh"

template void jax_mla::indexer::launch_scores<false>(const ScoreParams&, Stream);
