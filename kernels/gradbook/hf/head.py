"""Fuses a model's output projection with its loss.

While the model's forward runs with labels, its head is hidden behind a `HeadCall`, which postpones the call
until it is known what the logits are for. The head is then called once, with its hooks, so under FSDP its
weight is gathered as usual.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.head_probe import probe_head
from gradbook.hf.logits import DeferredLogits, NoLogits, Transform, unavailable
from gradbook.hf.override import Override, Unfusable, follow
from gradbook.plain import has_global_hooks, has_linear_forward, is_plain, modes


class HeadCall:
    """Stands where the head stood, for one step."""

    def __init__(self, head: Any, options: dict[str, Any]) -> None:
        self.head, self.options = head, options
        self.hidden: Any = None
        self.real: Tensor | None = None
        self.fused: Tensor | None = None
        self.finished = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.hidden is not None or kwargs or len(args) != 1 or not is_plain(args[0]):
            return self.head(*args, **kwargs)
        self.hidden = hidden = args[0]
        self.had_grad, self.autocast = modes(hidden)
        shape = (*hidden.shape[:-1], self.head.weight.shape[0])
        return DeferredLogits(self, shape, self.autocast or hidden.dtype, Transform())

    def is_pending(self) -> bool:
        """Whether the head has yet to run, and would run now as it would have when it was called."""
        return (
            self.real is None and self.fused is None and (self.had_grad, self.autocast) == modes(self.hidden)
        )

    def logits(self) -> Tensor:
        if self.real is None:
            if self.finished:
                unavailable()
            if self.fused is not None and self.head._forward_hooks:
                raise RuntimeError(
                    "gradbook.hf.patch: the model used its logits after its loss, which would run a sharded "
                    "head twice; patch it with head=False"
                )
            grad, dtype = self.had_grad, self.autocast
            with (
                torch.set_grad_enabled(grad),
                torch.autocast(self.hidden.device.type, dtype, dtype is not None),
            ):
                self.real = self.head(self.hidden)
        return self.real

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        """The fused loss; or None, if the weight turns out to be no ordinary tensor."""
        head = self.head

        def forward(hidden: Tensor) -> Tensor:
            weight, bias = head.weight, head.bias
            if not is_plain(weight):
                return nn.functional.linear(hidden, weight, bias)
            rows = hidden.reshape(-1, hidden.shape[-1])
            self.fused = gb.linear_cross_entropy(rows, weight, target, bias=bias, **options, **self.options)
            return self.fused

        if not head._forward_hooks:
            output = forward(self.hidden)
        else:  # FSDP's: the weight is whole only inside the call, and backward must pass through its output
            head.__dict__["forward"] = forward
            try:
                output = head(self.hidden)
            finally:
                del head.__dict__["forward"]
        if self.fused is None:
            self.real = output
        return self.fused  # `output` may have been rounded to FSDP's output dtype

    def settle(self, x: Any) -> Any:
        """What the caller gets in place of `x`."""
        if not isinstance(x, DeferredLogits):
            return x
        return NoLogits() if self.fused is not None and self.real is None else x.tensor()


class FusedHead(Override):
    """Wraps the model's forward. A hook would not do: PEFT calls `forward` directly."""

    def __init__(self, module: nn.Module, options: dict[str, Any], fuse_evaluation: bool) -> None:
        super().__init__(module)
        head = find_head(module)
        self.path = next(tuple(name.split(".")) for name, child in module.named_modules() if child is head)
        self.options, self.fuse_evaluation = options, fuse_evaluation
        self.previous = module.__dict__.get("forward")  # accelerate's mixed precision, for one
        self.loss_function = module.__dict__.get("_loss_function")
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        if "labels" not in names:
            raise Unfusable("the model's forward takes no labels")
        self.labels_at = names.index("labels")
        self.transform = probe_head(module, self.path)
        self.needed_logits = False

    def install(self, is_root: bool) -> None:
        super().install(is_root=True)

    def remove(self) -> None:
        super().remove()
        if self.previous is not None:
            self.module.__dict__.setdefault("forward", self.previous)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return super().stock(*args, **kwargs) if self.previous is None else self.previous(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        trains = self.module.training and torch.is_grad_enabled()
        if labels is None or not (trains or self.fuse_evaluation) or self.obstacle() is not None:
            return self.stock(*args, **kwargs)
        parent, name = follow(self.module, self.path[:-1]), self.path[-1]
        call = HeadCall(parent._modules[name], self.options)
        parent._modules[name] = call
        try:
            output = self.stock(*args, **kwargs)
        finally:
            parent._modules[name] = call.head
        if isinstance(output, dict):
            for key in [key for key, value in output.items() if isinstance(value, DeferredLogits)]:
                output[key] = call.settle(output[key])
        elif type(output) in (tuple, list):
            output = type(output)([call.settle(x) for x in output])
        call.finished = True
        if not torch.compiler.is_compiling():
            self.needed_logits = call.fused is None or call.real is not None
        return output

    def obstacle(self) -> str | None:
        head, name = follow(self.module, self.path), self.path[-1]
        if not self.active:
            return "undone"
        if self.module.__dict__.get("_loss_function") is not self.loss_function:
            return "loss_function has been replaced; patch again to probe the new one"
        if not isinstance(head, nn.Module) or not has_linear_forward(head):
            return f"{name} is wrapped or quantised ({type(head).__module__}.{type(head).__name__})"
        hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
        foreign = [hook for hook in hooks if not _is_fsdp(hook)]
        if foreign or head._backward_hooks or head._backward_pre_hooks or has_global_hooks():
            return f"{name} has a hook, which may need the logits"
        weight = head._parameters.get("weight")
        if weight is None:
            return None if is_plain(head.__dict__.get("weight")) else f"the weight of {name} is parametrised"
        if not is_plain(weight) and not hasattr(weight, "placements"):
            return f"the weight of {name} is quantised ({type(weight).__name__}, {weight.dtype})"
        return None

    def describe(self) -> str:
        options = [f"{name}={value:g}" for name, value in self.transform.options().items() if value != 1]
        name = f"linear_cross_entropy({', '.join(options)})" if options else "linear_cross_entropy"
        when = "given labels" if self.fuse_evaluation else "given labels in training mode"
        return f"{name}, {when}" + (
            "; but the last such step needed its logits" if self.needed_logits else ""
        )


def find_head(module: Any) -> nn.Module | None:
    """The output projection that `module` declares, if it is one of its own submodules."""
    head = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None
    return head if head is not module and any(head is child for child in module.modules()) else None


def _is_fsdp(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
