#include "indexer/scores.cuh"

template void jax_mla::indexer::launch_scores<true>(const ScoreParams&, Stream);
