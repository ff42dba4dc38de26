import math

import pytest
import torch

from stretto.errors import StrettoError
from stretto.ops import int8
from tests.ranks import DEVICE, assert_near

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


def round_trip(x):
    return int8.decode(int8.encode(x), x.shape[-1], x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (63,), (4096,), (3, 65), (2, 3, 640), (0,), (2, 0), (0, 70)])
def test_any_length_comes_back_within_a_percent(shape, dtype):
    x = values(*shape, dtype=dtype)
    packet = int8.encode(x)
    assert (packet.dtype, packet.shape) == (torch.uint8, (*shape[:-1], int8.encoded_size(shape[-1])))
    assert round_trip(x).dtype == dtype
    assert_near(round_trip(x), x, 0.01)


def test_a_packet_is_codes_then_scales_then_zeros():
    x = torch.zeros(64, device=DEVICE)
    x[1] = 127 * 64 * 2  # row 1 of the Hadamard matrix alternates, and 2.0 is 0x4000 in bf16
    assert int8.encode(x).view(torch.int8).tolist() == [127, -127] * 32 + [0x00, 0x40] + [0] * 14
    assert int8.encoded_size(64 * 1024) == 66 * 1024


def test_an_outlier_does_not_wipe_out_its_block():
    x = values(256, 64)
    x[:, 5] = 100
    step = x.abs().amax(1, keepdim=True) / 127
    unrotated = (x / step).round() * step
    assert (round_trip(x) - x).norm() < (unrotated - x).norm() / 4


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("size", [0.0, 1e-34, 3e38])
def test_extreme_sizes_keep_their_precision(size, dtype):
    x = values(8, 64).tanh()
    x[0] = 1
    x = (x * size).to(dtype)
    assert_near(round_trip(x), x, 0.01)


def test_the_largest_code_does_not_wrap_round_at_any_scale():
    x = torch.linspace(1, 2, 4096, device=DEVICE)[:, None].expand(-1, 64)
    assert (round_trip(x) / x - 1).abs().max() < 0.005


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("bad", [[math.nan], [math.inf], [-math.inf], [math.inf, -math.inf]])
def test_non_finite_values_show_in_their_block_only(bad, dtype):
    x = values(2, 192, dtype=dtype)
    x[1, 70 : 70 + len(bad)] = torch.tensor(bad)
    expected = [True] * 64 + [False] * 64 + [True] * 64
    assert round_trip(x)[1].isfinite().tolist() == expected
    assert int8.decode_sum(int8.encode(x), 192).isfinite().tolist() == expected


def test_packets_are_summed_in_fp32():
    packets = int8.encode(values(3, 200) * torch.tensor([[1e3], [1], [1e-2]], device=DEVICE))
    total = int8.decode_sum(packets, 200)
    assert total.dtype == torch.float32
    assert_near(total, int8.decode(packets, 200, torch.float64).sum(0), 2e-7)


def test_decoding_gives_the_same_bits_however_it_is_done(monkeypatch):
    packets = int8.encode(values(3, 1000))
    together = int8.decode(packets, 1000, torch.float32)
    assert torch.equal(int8.decode(packets[1], 1000, torch.float32), together[1])
    monkeypatch.setattr("stretto.ops.cpu.int8.HAS_VNNI", False)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(int8.decode(packets, 1000, torch.float32), together)
        assert torch.equal(int8.encode(values(3, 1000)), packets)


def test_strided_input_changes_nothing():
    x = values(128, 3).T
    packets = int8.encode(x)
    assert torch.equal(packets, int8.encode(x.contiguous()))
    strided = torch.stack([packets, packets], -1)[..., 1]
    assert torch.equal(int8.decode(strided, 128, x.dtype), int8.decode(packets, 128, x.dtype))
    assert torch.equal(int8.decode_sum(strided, 128), int8.decode_sum(packets, 128))


def test_a_wrong_length_is_refused():
    with pytest.raises(StrettoError, match="length that was encoded"):
        int8.decode(int8.encode(values(64)), 65, torch.float32)


@pytest.mark.parametrize("shape", [(1, 70), (3, 128)])
def test_opcheck(shape):
    x = values(*shape)
    torch.library.opcheck(int8.encode, (x,))
    torch.library.opcheck(int8.decode, (int8.encode(x), shape[1], torch.float32))
    torch.library.opcheck(int8.decode_sum, (int8.encode(x), shape[1]))
