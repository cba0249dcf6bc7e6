"""One of two CPU ranks that train with `SFTTrainer`, unpatched and then patched.

torchrun --nproc_per_node 2 launched_trainer.py fsdp2|zero2|zero3 FOLDER
"""

import sys

import torch
from accelerate import DistributedType, state
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import gradbook.hf
from tiny_models import tiny, tiny_tokenizer


def shard_on_cpus():
    """accelerate sets up FSDP and DeepSpeed only for accelerators, though both run on gloo."""
    state.PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    initialise = state.AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    state.AcceleratorState.__init__ = with_fsdp


def sharding(mode):
    if mode == "fsdp2":
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}, "use_cpu": True}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and minutes to compile
    zero = {"stage": int(mode[-1]), "stage3_param_persistence_threshold": 0}
    zero |= dict.fromkeys(
        ["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000
    )
    config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return {"deepspeed": config | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}}


def whole(x):
    if hasattr(x, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([x]):
            return x.detach().clone()
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach()


def updates(mode, folder, family, patched):
    """What three steps add to each weight, and the patch's calls."""
    model = tiny(family)
    start = {name: x.detach().clone() for name, x in model.named_parameters()}
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    settings = SFTConfig(folder, bf16=False, save_strategy="no", report_to=[], **options, **sharding(mode))
    rows = Dataset.from_list([{"input_ids": list(range(3 + n, 10 + 2 * n))} for n in range(16)])
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tiny_tokenizer())
    calls = gradbook.hf.patch_trainer(trainer).calls if patched else {}
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    assert trainer.accelerator.distributed_type == ("FSDP" if mode == "fsdp2" else "DEEPSPEED")
    return {name: whole(x) - start[name] for name, x in trainer.model.named_parameters()}, dict(calls)


if __name__ == "__main__":
    mode, folder = sys.argv[1:]
    shard_on_cpus()
    runs = {
        name: [updates(mode, folder, name, patched) for patched in (False, True)]
        for name in ("qwen3", "qwen3_moe")
    }
    torch.save(runs, f"{folder}/{torch.distributed.get_rank()}.pt")
