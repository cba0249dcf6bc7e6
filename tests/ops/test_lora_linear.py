"""`lora_linear`, and the projection's shared passes, against autograd on the definition in float64."""

import pytest
import torch

import gradbook as gb
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.projection import project
from gradbook_reference import dropout, glu, lora_linear
from gradbook_reference.glu import Unit

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def leaf(*shape, dtype, device):
    scale = shape[-1] ** -0.5 if len(shape) == 2 else 1
    return (scale * torch.randn(shape)).to(device, dtype).requires_grad_()


def layer(n_in, n_out, rank, dtype, adapter, device):
    """weight, a, b and bias."""
    shapes = [((n_out, n_in), dtype), ((rank, n_in), adapter), ((n_out, rank), adapter), ((n_out,), dtype)]
    return [leaf(*shape, dtype=kind, device=device) for shape, kind in shapes]


def next_masks(x, *ps):
    """The masks that the next draw from the generator gives."""
    ones, seeds = torch.ones_like(x, dtype=F64).flatten(0, -2), dropout.draw_seeds(len(ps), x)
    masks = [
        dropout.forward(ones, dropout.Dropout(p, seed)) / (1 - p) for p, seed in zip(ps, seeds, strict=True)
    ]
    return [mask.view(x.shape) for mask in masks]


def check(ours, exact, leaves, dtype):
    """Outputs and gradients are within one epsilon of the truth, by their norms."""
    torch.manual_seed(1)
    got = ours(*leaves)
    torch.manual_seed(1)
    want = exact(*(wide := [x.detach().double().requires_grad_(x.requires_grad) for x in leaves]))
    upstream = [torch.randn_like(y) for y in got]
    needed = [[x for x in xs if x.requires_grad] for xs in (leaves, wide)]
    got = [*got, *torch.autograd.grad(got, needed[0], upstream)]
    want = [*want, *torch.autograd.grad(want, needed[1], [dy.double() for dy in upstream])]
    assert [x.dtype for x in got[len(upstream) :]] == [x.dtype for x in needed[0]]
    for x, y in zip(got, want, strict=True):
        assert (x - y).norm() <= max(torch.finfo(dtype).eps, 1e-6 if dtype == F32 else 1e-13) * y.norm()


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(
    ("dtype", "adapter", "rank"),
    [(BF16, F32, 16), (BF16, BF16, 5), (BF16, F32, 40), (BF16, F32, 70), (F16, F16, 8),
     (F16, F32, 8), (F32, F32, 3), (F64, F64, 3)],
    ids=str,
)  # fmt: skip
def test_values_and_gradients(device, dtype, adapter, rank, p):
    leaves = [leaf(2, 67, 300, dtype=dtype, device=device), *layer(300, 270, rank, dtype, adapter, device)]
    check(
        lambda *xs: [gb.lora_linear(*xs, scale=1.5, dropout=p)],
        lambda *xs: [lora_linear.definition(*xs, 1.5, *next_masks(xs[0], p))],
        leaves,
        dtype,
    )


@pytest.mark.parametrize("ps", [(0.0, 0.0, 0.0), (0.2, 0.0, 0.5)])
def test_projections_of_one_input_have_masks_of_their_own(device, ps):
    sizes = (600, 16), (40, 1), (270, 20)
    leaves = [x for n, rank in sizes for x in layer(140, n, rank, BF16, F32, device)]

    def ours(x, *xs):
        fours = zip(xs[::4], xs[1::4], xs[2::4], xs[3::4], ps, strict=True)
        return project(
            [Projection(DENSE, w, bias, [Adapter(a, b, 2.0, p)]) for w, a, b, bias, p in fours], BF16, x
        )

    def exact(x, *xs):
        return [
            lora_linear.definition(x, *xs[4 * i : 4 * i + 4], 2.0, mask)
            for i, mask in enumerate(next_masks(x, *ps))
        ]

    check(ours, exact, [leaf(1, 70, 140, dtype=BF16, device=device), *leaves], BF16)


@pytest.mark.parametrize(
    ("activation", "packed", "rank", "p", "frozen"),
    [
        ("swiglu", False, 16, 0.0, [2]),
        ("swiglu", True, 8, 0.3, []),
        ("geglu", False, 70, 0.3, [2]),
        ("situ_glu", False, 33, 0.0, [2, 3]),
        ("swiglu", False, 16, 0.0, [0, 1, 2]),
    ],
)
def test_a_projection_of_a_gated_unit(device, activation, packed, rank, p, frozen):
    unit = Unit(activation)
    leaves = [
        *(leaf(2, 40, 150, dtype=BF16, device=device) for _ in "gu"),
        *layer(150, 48, rank, BF16, F32, device),
    ]
    for i in frozen:
        leaves[i].requires_grad_(False)

    def ours(gate, up, w, a, b, bias):
        halves = (torch.cat([gate, up], -1), None) if packed else (gate, up)
        return project([Projection(DENSE, w, bias, [Adapter(a, b, 2.0, p)])], BF16, *halves, unit)

    def exact(gate, up, *xs):
        return [lora_linear.definition(glu.definition(gate, up, *unit), *xs, 2.0, *next_masks(gate, p))]

    check(ours, exact, leaves, BF16)


def test_dropouts_mask_is_fair_and_follows_the_generator(device):
    def mask(p=0.25):
        eye = torch.eye(64, device=device, dtype=BF16)
        return gb.lora_linear(eye.new_ones(1024, 64), 0 * eye, eye, eye, dropout=p).float()

    torch.manual_seed(3)
    first, second = mask(), mask()
    torch.manual_seed(3)
    assert torch.equal(mask(), first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3], rel=2**-8) and not mask(1.0).any()
    z, other = (((x > 0).float() - 0.75) / (0.75 * 0.25) ** 0.5 for x in (first, second))
    corners = z[::2, ::2] * z[1::2, ::2] * z[::2, 1::2] * z[1::2, 1::2]  # their keys' xor is 0
    for noise in z, z * other, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], corners:
        assert noise.mean().abs() < 4 / noise.numel() ** 0.5
    assert 0.9 < z.mean(1).std() * 8 < 1.1 and 0.7 < z.mean(0).std() * 32 < 1.3


def test_float32_adapters_keep_their_range_beside_float16(device):
    x, (w, a, b, _) = leaf(1, 9, 32, dtype=F16, device=device), layer(32, 32, 4, F16, F32, device)
    small, large = (torch.autograd.grad(gb.lora_linear(x, w, a, k * b).sum(), a)[0] for k in (2**-30, 1))
    torch.testing.assert_close(small * 2**30, large)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"weight": torch.ones(4, 7)},
            ValueError,
            r"weight has shape \(4, 7\), but must have shape \[out, 8\]",
        ),
        ({"a": torch.ones(8, 2)}, ValueError, r"a has shape \(8, 2\)"),
        ({"b": torch.ones(4, 3)}, ValueError, r"must have shape \[4, 2\]"),
        ({"bias": torch.ones(1)}, ValueError, "bias has shape"),
        ({"a": torch.ones(2, 8).half()}, TypeError, "a has dtype torch.float16"),
        ({"x": torch.ones(3, 8).half()}, TypeError, "weight has dtype torch.float32"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    good = {"x": torch.ones(3, 8), "weight": torch.ones(4, 8), "a": torch.ones(2, 8), "b": torch.ones(4, 2)}
    with pytest.raises(error, match=words):
        gb.lora_linear(**good | change)


@pytest.mark.gpu
def test_a_replayed_graph_draws_a_new_mask():
    x, (w, a, b, _) = torch.ones(256, 64, device="cuda", dtype=BF16), layer(64, 64, 16, BF16, F32, "cuda")
    with torch.no_grad():
        gb.lora_linear(x, w, a, b, dropout=0.5)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = gb.lora_linear(x, w, a, b, dropout=0.5)
    first, second = ((graph.replay(), y.clone())[1] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.fixture
def products(monkeypatch):
    """The widths of the matmuls that take their adapter's term inside. Here even small ones do."""
    from gradbook.fused import lora_product

    widths = []
    real = lora_product.product

    def product(*arguments):
        widths.append(arguments[-1].shape[1])
        real(*arguments)

    monkeypatch.setattr(lora_product, "product", product)
    monkeypatch.setattr(lora_product, "_gains", lambda *shapes: True)
    return widths


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("n_in", [136, 132])
def test_the_term_inside_the_wide_matmul(kernel_device, products, n_in, p):
    sizes = (520, 16), (40, 3), (264, 24)
    leaves = [x for n, rank in sizes for x in layer(n_in, n, rank, BF16, F32, kernel_device)]
    scales = 1.5, 2.0, 0.3

    def ours(x, *xs):
        layers = [Projection(DENSE, xs[0])]
        for i, scale in enumerate(scales):
            w, a, b, bias = xs[4 * i : 4 * i + 4]
            layers.append(Projection(DENSE, w, bias, [Adapter(a, b, scale, p)]))
        return project(layers, BF16, x)

    def exact(x, *xs):
        pairs = enumerate(zip(scales, next_masks(x, p, p, p), strict=True))
        return [x @ xs[0].T] + [lora_linear.definition(x, *xs[4 * i : 4 * i + 4], *pair) for i, pair in pairs]

    check(ours, exact, [leaf(1, 150, n_in, dtype=BF16, device=kernel_device), *leaves], BF16)
    is_tuned = kernel_device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert products == ([520, 40, 264] if is_tuned and n_in % 8 == 0 else [])


@pytest.mark.parametrize(
    ("tokens", "width", "rank", "dtype", "is_served"),
    [
        (4096, 14336, 16, BF16, True),
        (4096, 14336, 16, F16, False),
        (4096, 14336, 64, BF16, False),
        (4096, 14340, 16, BF16, False),
        (4096, 1024, 16, BF16, False),  # the launch would cost the host more than it saves
        (1280, 14336, 16, BF16, False),  # most SMs would idle in the last turn
    ],
)
def test_which_layers_take_the_term_inside(tokens, width, rank, dtype, is_served):
    pytest.importorskip("triton")
    from gradbook.fused import lora_product
    from gradbook.runtime.launch import Card, redirect

    shapes = (tokens, 4096), (width, 4096), (width, rank)
    x, weight, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    for arch in "sm90", "sm80":
        with redirect(Card(arch, 132, 32), print):
            assert lora_product.serves(x, [weight], [b]) == (is_served and arch == "sm90")
