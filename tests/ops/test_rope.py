from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference.rope import definition
from layer_checks import (
    addresses,
    assert_last_rows_stand_alone,
    assert_matches,
    assert_only_needed_gradients,
    dtypes,
    far_apart,
    gradcheck,
    layouts,
    random,
    saved_by,
)

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def tables(positions, dim, device):
    """As a Hugging Face model makes them: a column for each feature, the two halves alike."""
    angles = torch.as_tensor(positions, dtype=F64)[..., None] * 100.0 ** -(torch.arange(0, dim, 2) / dim)
    angles = torch.cat((angles, angles), -1).to(device)
    return angles.cos(), angles.sin()


def assert_turns(q, k, cos, sin, upstream_layout="contiguous", **options):
    op, exact = (partial(f, cos=cos, sin=sin, **options) for f in (gb.rope, definition))
    return assert_matches(op, exact, q, k, upstream_layout=upstream_layout)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradcheck(device, interleaved):
    """The columns of a pair disagree here, so the transpose is not the inverse rotation."""
    cos, sin = (random((1, 4), F64, device) for _ in range(2))
    gradcheck(partial(gb.rope, cos=cos, sin=sin, interleaved=interleaved), device, (1, 1, 1, 5), (1, 1, 1, 5))


@settings(max_examples=40)
@given(st.data())
def test_matches_definition(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def tensor(shape):
        return random(shape, data.draw(dtypes), device, data.draw(layouts))

    batch, seq, heads_dim = pick(2, 1, 3, 0), pick(3, 1, 7, 0), pick(1, 2)
    rotary_dim = pick(6, 2, 16, 40)
    dim = rotary_dim + pick(0, 0, 1, 24)
    q, k = (
        tensor((batch, heads, seq, dim) if heads_dim == 1 else (batch, seq, heads, dim))
        for heads in (pick(3, 1, 4), pick(2, 1, 5, 0))
    )
    table_shape = (*pick((batch,), (1,), ()), seq, rotary_dim // pick(1, 2))
    options = {"interleaved": pick(False, True), "heads_dim": heads_dim, "rotary_dim": rotary_dim}
    outputs = assert_turns(q, k, tensor(table_shape), tensor(table_shape), data.draw(layouts), **options)
    assert [y.dtype for y in outputs] == [q.dtype, k.dtype]


@pytest.mark.parametrize(("heads", "seq", "dim"), [(37, 3, 128), (1, 150, 32), (2, 2, 5000)])
def test_every_kind_of_tile(device, heads, seq, dim):
    """Several programs to a token, many tokens to a program, and a very wide head."""
    q, k = (random((2, n, seq, dim), BF16, device, "transposed") for n in (heads, 1))
    assert_turns(q, k, *(random((2, seq, dim), F32, device) for _ in range(2)))


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_quarter_turn_of_each_pairing(device, interleaved, turned):
    q = torch.tensor([[[[1.0, 2, 3, 4]]]], device=device)
    for width in (4, 2):
        cos, sin = torch.zeros(1, width, device=device), torch.ones(1, width, device=device)
        assert gb.rope(q, q, cos, sin, interleaved=interleaved, rotary_dim=4)[1].flatten().tolist() == turned


def test_backward_is_the_inverse_rotation(device):
    q = random((1, 2, 3, 8), F64, device).requires_grad_()
    turned, _ = gb.rope(q, q.detach(), *tables([0, 1, 2], 8, device))
    torch.testing.assert_close(torch.autograd.grad(turned, q, turned.detach())[0], q.detach())


def test_each_sample_uses_its_own_table(device):
    q = random((2, 2, 2, 8), F64, device)
    together, _ = gb.rope(q, q, *tables([[0, 1], [5, 6]], 8, device))
    for i, positions in enumerate([[0, 1], [5, 6]]):
        alone, _ = gb.rope(q[i : i + 1], q[i : i + 1], *tables(positions, 8, device))
        torch.testing.assert_close(together[i], alone[0])


def test_features_past_the_tables_pass_through(device):
    q = random((1, 2, 3, 8), BF16, device)
    turned, _ = gb.rope(q, q, *tables([1, 2, 3], 4, device))
    assert torch.equal(turned[..., 4:], q[..., 4:])
    assert not torch.equal(turned[..., :4], q[..., :4])


@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_of_pairs_are_not_taken_for_half_a_rotation(interleaved):
    q, angles = torch.randn(1, 2, 3, 8), torch.randn(3, 4)
    with pytest.raises(ValueError, match="a column for each pair of features; pass rotary_dim"):
        gb.rope(q, q, angles.cos(), angles.sin(), interleaved=interleaved)
    twice = angles[:, :2].repeat_interleave(2, 1) if interleaved else angles[:, :2].repeat(1, 2)
    assert_turns(q, q, twice.cos(), twice.sin(), interleaved=interleaved)


def test_tables_from_a_conjugate(device):
    """`conj().imag` is a view that only notes its minus sign: memory still holds the positive values."""
    angles = torch.randn(3, 2, device=device)
    turns = torch.polar(torch.ones_like(angles), angles).conj()
    q = random((1, 2, 3, 4), F32, device)
    assert_turns(q, q, turns.real, turns.imag, interleaved=True, rotary_dim=4)


def test_only_needed_gradients(device):
    cos, sin = (random((3, 4), F64, device) for _ in range(2))
    q, k = (random((1, heads, 3, 4), F64, device) for heads in (4, 2))
    assert_only_needed_gradients(partial(gb.rope, cos=cos, sin=sin), q, k)


def test_one_output_unused(device):
    q, k = (random((1, heads, 3, 4), F64, device).requires_grad_() for heads in (4, 2))
    cos, sin = tables([1, 2, 3], 4, device)
    got, exact = (
        torch.autograd.grad(op(q, k, cos, sin)[1].sum(), (q, k), allow_unused=True)
        for op in (gb.rope, definition)
    )
    torch.testing.assert_close(got, exact)


@pytest.mark.parametrize("upstream", ["contiguous", "transposed"])
def test_slices_of_a_packed_projection(device, upstream):
    """Only the tables are kept, and results come in the projection's order, so that `view` needs no copy."""
    qkv = torch.randn(2, 5, 8, 4, device=device, requires_grad=True)
    q, k, _ = qkv.transpose(1, 2).split([4, 2, 2], 1)
    cos, sin = tables(range(5), 4, device)
    assert addresses(saved_by(gb.rope, q, k, cos, sin)) == addresses([cos, sin])
    outputs = gb.rope(q, k, cos, sin)
    gradients = torch.autograd.grad(outputs, (q, k), [random(x.shape, F32, device, upstream) for x in (q, k)])
    assert all(x.transpose(1, 2).is_contiguous() for x in outputs + gradients)


def test_contiguous_heads_get_contiguous_gradients(device):
    q = torch.randn(2, 4, 5, 4, device=device, requires_grad=True)
    turned, _ = gb.rope(q, q.detach(), *tables(range(5), 4, device))
    (dq,) = torch.autograd.grad(turned, q, random(q.shape, F32, device, "transposed"))
    assert turned.is_contiguous() and dq.is_contiguous()


@pytest.mark.parametrize("far", [0, 1, 2, 3])
def test_offsets_past_32_bits(kernel_device, far):
    q = far_apart(random((3, 3, 3, 3), BF16, kernel_device)).movedim(0, far)
    assert_turns(q, q, *(random((3, 3, 2), F32, kernel_device) for _ in range(2)))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    q, k = (torch.randn(2**16 + 2, 8, n, 128, dtype=BF16, device="cuda").transpose(1, 2) for n in (32, 8))
    cos, sin = (table.float() for table in tables(range(8), 128, "cuda"))
    assert_last_rows_stand_alone(partial(gb.rope, cos=cos, sin=sin), q, k)


Q, TABLE = torch.ones(2, 4, 3, 8), torch.ones(3, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 3, 8\)"),
        ({"q": Q.long()}, TypeError, "q has dtype torch.int64"),
        ({"k": None}, TypeError, "k is of type NoneType"),
        ({"k": Q[:1]}, ValueError, r"k has shape \(1, 4, 3, 8\)"),
        ({"k": Q[:, :, :2]}, ValueError, r"k has shape \(2, 4, 2, 8\)"),
        ({"k": Q[..., :4]}, ValueError, r"k has shape \(2, 4, 3, 4\)"),
        ({"k": Q.to("meta")}, ValueError, "k is on device meta"),
        ({"cos": TABLE[:2]}, ValueError, r"cos has shape \(2, 8\).*seq 3"),
        ({"cos": torch.ones(3, 3, 8)}, ValueError, r"cos has shape \(3, 3, 8\).*batch 2"),
        ({"cos": TABLE[None, None]}, ValueError, r"cos has shape \(1, 1, 3, 8\)"),
        ({"sin": TABLE[:, :4]}, ValueError, r"sin has shape \(3, 4\)"),
        ({"sin": TABLE.to("meta")}, ValueError, "sin is on device meta"),
        ({"cos": TABLE.clone().requires_grad_()}, ValueError, "cos requires grad"),
        ({"sin": TABLE.clone().requires_grad_()}, ValueError, "sin requires grad"),
        ({"heads_dim": 2}, ValueError, "is heads_dim right"),
        ({"heads_dim": 0}, ValueError, "heads_dim is 0"),
        ({"rotary_dim": 16}, ValueError, "rotary_dim is 16.*head size, 8"),
        ({"rotary_dim": 0}, ValueError, "rotary_dim is 0"),
        ({"rotary_dim": 6}, ValueError, "cos is 8 wide, but must be 6 or 3"),
        ({"rotary_dim": 8.0}, TypeError, "rotary_dim is of type float"),
        ({"cos": TABLE[:, :3], "sin": TABLE[:, :3]}, ValueError, r"width of cos\) is 3, but must be even"),
        ({"interleaved": "yes"}, TypeError, "interleaved is 'yes'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        gb.rope(**{"q": Q, "k": Q, "cos": TABLE, "sin": TABLE} | changes)


def test_tokens_without_a_batch():
    q, k = torch.randn(5, 4, 8, requires_grad=True), torch.randn(5, 2, 8, requires_grad=True)
    cos, sin = torch.randn(2, 5, 8)
    got = gb.rope(q, k, cos, sin)
    expected = [x[0] for x in definition(q[None], k[None], cos, sin, heads_dim=2)]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (q, k), (q, k)) for y in (got, expected)))
