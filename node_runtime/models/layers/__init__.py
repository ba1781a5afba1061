"""The layers that families compose. Each knows its tensors' names and shards, and which kernels it calls.

Layers pass on two tensors of [token, feature]. `residual` is the residual stream, which they change in
place. `update` is the last block's output, which the next norm still has to add to `residual`. It is
None if a GEMM has already added it.
"""
