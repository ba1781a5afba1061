"""Shows one GPU to each process that has this folder on its PYTHONPATH. The stand-in computes on the CPU."""

from node_runtime.hardware import cuda_driver

cuda_driver.device_count = lambda: 1
cuda_driver.device_memory = lambda index: (2**33, 2**33)
