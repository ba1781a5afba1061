"""The Ascend NPU device, over torch_npu. It is checked against that library's contract, not on hardware."""
