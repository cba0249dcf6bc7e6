"""What the tests of the layer ops share: inputs of every layout, and float64 autograd as the judge."""

import torch
from hypothesis import strategies as st

dtypes = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16])
leading_shapes = st.lists(st.sampled_from([1, 2, 3, 5, 2, 3, 0]), max_size=4).map(tuple)
layouts = st.sampled_from(["contiguous", "transposed", "sliced", "stepped", "reversed", "expanded"])


def random(shape, dtype, device, layout="contiguous"):
    """Gaussian values in a view of that layout. The memory around the view holds NaN."""
    shape = tuple(shape)
    values = torch.randn(shape, dtype=torch.float64).to(device, dtype)
    if layout == "transposed" and len(shape) > 2:
        return values.transpose(-3, -2).contiguous().transpose(-3, -2)
    if layout == "reversed":
        order = list(reversed(range(len(shape))))
        return values.permute(order).contiguous().permute(order)
    if layout == "expanded":
        return values[:1].expand(shape)
    if layout == "sliced":
        room = values.new_full([n + 3 for n in shape], torch.nan)
        return room[tuple(slice(1, n + 1) for n in shape)].copy_(values)
    if layout == "stepped":
        return values.new_full((*shape[:-1], 2 * shape[-1]), torch.nan)[..., ::2].copy_(values)
    return values


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_rounded_once(got, exact, computed_in=None):
    """`got` is within half a unit in its last place of `exact`, give or take the error of the arithmetic."""
    computed_in = computed_in or got.dtype
    noise = 1e-12 if computed_in == torch.float64 else 4e-6
    scale = 1 + (exact.abs().max().item() if exact.numel() else 0)
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=noise * scale)


def assert_matches(op, definition, *inputs, upstream_layout="contiguous"):
    """`op` has the outputs and gradients of `definition` in float64, and changes nothing that it is given."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().to(torch.float64, copy=True).requires_grad_() for x in inputs]
    outputs, exact = as_tuple(op(*inputs)), as_tuple(definition(*wide))
    upstream = [random(y.shape, y.dtype, y.device, upstream_layout) for y in outputs]
    wide_upstream = [dy.to(torch.float64, copy=True) for dy in upstream]
    gradients = torch.autograd.grad(outputs, inputs, upstream)
    exact_gradients = torch.autograd.grad(exact, wide, wide_upstream)

    narrowest = min((x.dtype for x in inputs), key=lambda dtype: dtype.itemsize)
    for got, wanted in zip(outputs + gradients, exact + exact_gradients, strict=True):
        assert_rounded_once(got.detach(), wanted.detach(), narrowest)
    for given, copy in zip(inputs + upstream, wide + wide_upstream, strict=True):
        assert torch.equal(given.double(), copy)
    return outputs


def gradcheck(op, device, *shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(op, inputs, atol=1e-8, rtol=1e-6)


def saved_by(op, *inputs):
    """The tensors that `op` keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        op(*inputs)
    return saved


def addresses(tensors):
    return [x.data_ptr() for x in tensors]


def assert_only_needed_gradients(op, *inputs):
    """Whichever inputs ask for a gradient, each gets the one that it gets when they all do."""

    def gradients(wanted):
        leaves = [x.detach().requires_grad_(bool(wanted >> i & 1)) for i, x in enumerate(inputs)]
        sum((y * y).sum() for y in as_tuple(op(*leaves))).backward()
        return [x.grad for x in leaves]

    everything = 2 ** len(inputs) - 1
    full = gradients(everything)
    for wanted in range(1, everything):
        for i, gradient in enumerate(gradients(wanted)):
            if wanted >> i & 1:
                torch.testing.assert_close(gradient, full[i])
            else:
                assert gradient is None


def assert_last_rows_stand_alone(op, *inputs, rows=2):
    """Past 2³¹ elements, the last rows' outputs and gradients are those of the same rows run alone."""

    def last_rows(inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        outputs = as_tuple(op(*inputs))
        gradients = torch.autograd.grad(outputs, inputs, [y.detach() for y in outputs])
        return [x[-rows:].clone() for x in outputs + gradients]

    assert inputs[0].numel() > 2**31
    for together, alone in zip(last_rows(inputs), last_rows([x[-rows:] for x in inputs]), strict=True):
        assert together.abs().sum() > 0
        assert torch.equal(together, alone)


def far_apart(x):
    """A copy of `x` whose first dimension, of size 3, spans 2³¹ elements. Untouched pages cost no memory."""
    room = x.new_empty(2**31 + x[0].numel())
    return room.as_strided(x.shape, (2**30, *x[0].contiguous().stride())).copy_(x)
