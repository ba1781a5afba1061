"""The `kernels` suite: our CUDA kernels beside the published timings of other engines' kernels."""
