import pytest
import torch

from tests.support.doctor_command import doctor


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_passes(dtype):
    findings = doctor("--verify", "--device", "cuda", "--dtype", dtype)
    assert findings["transport"]["detail"] == "cuda-ipc"
