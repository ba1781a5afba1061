"""The CUDA device: Triton kernels around cuBLAS GEMMs, replayed from CUDA graphs."""
