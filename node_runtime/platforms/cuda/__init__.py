"""The CUDA device: Triton kernels around cuBLAS products, replayed from CUDA graphs."""
