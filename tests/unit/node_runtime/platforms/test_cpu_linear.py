"""However the CPU keeps a float32 weight, its GEMMs have float32's accuracy."""

import pytest
import torch

from node_runtime.platforms.cpu import linear


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_one(value):
    weight = random(70, 600).bfloat16().float()
    weight[-1, -1] = value
    return weight


# Each weight, and whether float16 can hold it.
WEIGHTS = {
    "saved in bfloat16": ((0.05 * random(70, 600)).bfloat16().float(), True),
    "saved in float16": (random(33, 17).half().float(), True),
    "zeros": (torch.zeros(5, 8), True),
    "saved in float32": (random(70, 600), False),
    "too small": ((1e-6 * random(70, 600)).bfloat16().float(), False),
    "one too large": (with_one(2.0**17), False),
}


@pytest.mark.parametrize("missing", [(), ("_has_fbgemm",), ("_has_fbgemm", "_has_onednn")], ids=len)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_gemms_are_as_exact_as_float32(kind, missing, monkeypatch):
    for name in missing:
        monkeypatch.setattr(linear, name, lambda: False)
    weight, fits = WEIGHTS[kind]
    assert linear.fits_float16(weight) == fits
    for bias in (None, random(len(weight)) * weight.std()):
        multiply = linear.pack_linear(weight.clone(), bias)
        for rows in (1, 15, 130):
            states = random(rows, 2 * weight.shape[1])[:, ::2]
            exact = states.double() @ weight.double().T + (0 if bias is None else bias)
            assert (multiply(states) - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_weight_is_not_rounded_to_a_sound_one(value):
    assert not linear.pack_linear(with_one(value), None)(random(1, 600))[0, -1].isfinite()
