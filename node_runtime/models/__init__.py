"""The model families, the layers that they are made of, and how their weights are loaded.

`registry` is the way in. Launchers use it to check a model without loading torch, so it, the families
and `layers` import torch for annotations only. The arithmetic is in `kernels` and `torch_attention`.
"""
