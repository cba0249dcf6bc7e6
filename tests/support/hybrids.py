"""Tiny hybrid models, and stand-ins for the packages that keep packed sequences apart."""

import contextlib
import inspect
import itertools
import sys
import types
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gradbook.hf.core.library import closure_of
from padded import DEVICE
from tiny_models import batch, tiny

DELTA = ["qwen3_5_text", "qwen3_next", "olmo_hybrid"]  # one of each layout
FAMILIES = [*DELTA, "lfm2"]


def hybrid(family="qwen3_5_text", **overrides):
    """A layer with a convolution, then one of attention. Values have more heads than keys."""
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip(f"this version of transformers has no {family}")
    settings = {
        "layer_types": ["conv" if family.startswith("lfm2") else "linear_attention", "full_attention"],
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 8,
        "conv_bias": True,
        "use_cache": False,
    }
    model = tiny(family, **settings | overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # so that the state lasts for many tokens
                parameter.uniform_(-3, 0)
    return model.to(DEVICE)


def mixer_of(model):
    return next(m for name, m in model.named_modules() if name.endswith(("linear_attn", "layers.0.conv")))


def collated(lengths):
    """One row with every keyword that marks its sequences."""
    rows = [{"input_ids": batch(1, n + 2, seed=n)["input_ids"][0, :n].tolist()} for n in lengths]
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in flat.items()}


def _convolution(plain):
    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
        if seq_idx is None:
            return plain(x, weight, bias, activation=activation)
        rows = []
        for row, numbers in zip(x, seq_idx, strict=True):
            pieces = row[None].split(numbers.unique_consecutive(return_counts=True)[1].tolist(), 2)
            rows.append(torch.cat([plain(piece, weight, bias, activation=activation) for piece in pieces], 2))
        return torch.cat(rows)

    return causal_conv1d_fn


def _rule(plain):
    def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        ends = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        outputs = [
            plain(*(x[:, i:j] for x in (q, k, v, g, beta)), use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[
                0
            ]
            for i, j in itertools.pairwise(ends)
        ]
        return torch.cat(outputs, 1), None

    return chunk_gated_delta_rule


@contextlib.contextmanager
def packages_installed(model):
    """As if fla and causal-conv1d were installed. Their stand-ins run transformers' code on each sequence."""
    source = sys.modules[type(mixer_of(model)).__module__]
    with contextlib.ExitStack() as stack:
        for name, package, make in (
            ("causal_conv1d_fn", "causal_conv1d", _convolution),
            ("torch_chunk_gated_delta_rule", "fla", _rule),
        ):
            if not hasattr(source, name):
                continue
            installed = getattr(source, name)
            if isinstance(installed, torch.nn.Module):
                installed = closure_of(type(installed).forward)["func"]
            plain = inspect.unwrap(installed)
            ours = make(plain)
            scope = globals() | {"__name__": package}
            theirs = types.FunctionType(ours.__code__, scope, None, ours.__defaults__, ours.__closure__)
            with (
                mock.patch.dict(sys.modules, {package: types.ModuleType(package)}),
                mock.patch.object(hub_kernels, "resolve_internal_import", return_value=theirs),
                mock.patch.object(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, create=True),
            ):
                wrapped = hub_kernels.use_kernel_func_from_hub_with_fallback(ours.__name__, package)(plain)
            stack.enter_context(mock.patch.object(source, name, wrapped))
        yield
