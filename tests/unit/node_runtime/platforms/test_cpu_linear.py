"""However the CPU keeps a float32 weight, its GEMMs have float32's accuracy."""

import dataclasses

import pytest
import torch

from node_runtime.models.quantization import packed
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cpu import int4_linear, linear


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
    monkeypatch.setattr(linear, "_MOST_PLAIN_ELEMENTS", 0)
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
@pytest.mark.parametrize("most_plain", [0, linear._MOST_PLAIN_ELEMENTS])
def test_a_broken_weight_is_not_rounded_to_a_sound_one(value, most_plain, monkeypatch):
    monkeypatch.setattr(linear, "_MOST_PLAIN_ELEMENTS", most_plain)
    assert not linear.pack_linear(with_one(value), None)(random(1, 600))[0, -1].isfinite()


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("shape", "group", "zero_points", "reordered"),
    [((208, 256), 128, False, False), ((144, 480), 128, True, True), ((30, 100), 100, True, False)],
)
def test_4_bit_integers_are_multiplied_packed(shape, group, zero_points, reordered, exact, monkeypatch):
    monkeypatch.setattr(packed, "_CPU_PIECE_ELEMENTS", 1)
    monkeypatch.setattr(int4_linear, "_WIDENED_ELEMENTS", 40_000)
    random = torch.Generator().manual_seed(0)
    weight = Int4Weight.quantize(torch.randn(shape, generator=random), group, zero_points)
    order = torch.randperm(shape[1], generator=random).int() if reordered else torch.arange(shape[1])
    matrix, bias = weight.dequantize(), torch.randn(shape[0], generator=random)
    linear = int4_linear.pack_int4(
        dataclasses.replace(weight, order=order if reordered else None), bias, exact=exact
    )
    rounds = not exact and shape[0] % 16 == 0
    for tokens in (1, 3, 9):
        states = torch.randn(tokens, shape[1] + 1, generator=random)[:, 1:]
        expected = states[:, order] @ matrix.T + bias
        error = (linear(states) - expected).norm() / expected.norm()
        assert 1e-4 < error < 5e-3 if rounds else error < 1e-6
