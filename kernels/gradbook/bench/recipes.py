"""The recipes' models and batches: random, and the same for every candidate."""

import json
import os
import random
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.bench import peers
from gradbook.bench.train import _TINY_MODEL, MODELS
from gradbook.hf.linear.quantised_stack import QuantisedStack, is_stack, quantised
from gradbook_reference.four_bit import mxfp4_stack

SMALL = MODELS["llama-3.2-1b"] | {"tie_word_embeddings": True}
LARGE = SMALL | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
LARGE["tie_word_embeddings"] = False  # Llama 3.1 8B
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PROJECTIONS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
_STACKS = ("experts.gate_up_proj", "experts.down_proj")
_TINY_EXTRAS = {  # for the models that have these options
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "full_attention_interval": 2,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
    "global_head_dim": 32,
}


class Recipe(NamedTuple):
    """LoRA on the linear layers in `targets`, with float32 adapters under bf16 autocast.

    Attributes:
        rank: 0 means no adapters.
        full: Train every weight in bf16 instead, without autocast.
        lengths: "equal"; or conversations of many lengths, "padded", or "flat" in one row.
        activation_bytes: For gradbook's patch.
        flex: Attend with `flex_attention`, which skips the blocks between the conversations of a flat row.
        expert_rank: The rank of LoRA on stacked experts, or 0.
        kinds: The number of layers within which each kind of layer occurs.
        published_as: The real model's name. Unsloth chooses its patches by that.
        scales: A factor for the first values of the weights whose names end so.
    """

    options: dict[str, Any]
    batch: int
    length: int = 2048
    checkpointing: bool = False
    four_bit: bool = False
    rank: int = 16
    dropout: float = 0.0
    full: bool = False
    lengths: str = "equal"
    activation_bytes: int | str | None = None
    flex: bool = False
    targets: tuple[str, ...] = PROJECTIONS
    expert_rank: int = 0
    kinds: int = 1
    published_as: str = "model"
    scales: tuple[tuple[str, float], ...] = ()

    def shrunk(self) -> "Recipe":
        extras = {name: size for name, size in _TINY_EXTRAS.items() if name in self.options}
        options = self.options | _TINY_MODEL | extras
        return self._replace(options=options, batch=2, length=16, kinds=min(self.kinds, 2))

    def with_layers(self, count: int) -> "Recipe":
        return self._replace(options=self.options | {"num_hidden_layers": count})

    def lora(self) -> dict[str, Any]:
        """The arguments of PEFT's `LoraConfig`."""
        lora: dict[str, Any] = {"r": self.rank, "lora_alpha": 32, "lora_dropout": self.dropout}
        lora["target_modules"] = list(self.targets)
        if self.expert_rank:
            lora["target_parameters"] = list(_STACKS)
        if self.expert_rank not in (0, self.rank):
            lora["rank_pattern"] = dict.fromkeys(_STACKS, self.expert_rank)
        return lora


def build(recipe: Recipe, candidate: str, device: str) -> Any:
    """That candidate's model, in training mode. gradbook's patch and torch.compile are left to the caller."""
    if candidate == "unsloth":
        return _initialise(_from_unsloth(recipe), recipe).train()
    transformers = peers.load("transformers")
    if recipe.flex and device == "cpu":
        raise peers.Unavailable("flex_attention has no backward on a CPU")
    if candidate == "liger":
        patches = peers.load("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
        patches[recipe.options["model_type"]]()
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            _config(recipe),
            dtype=torch.bfloat16,
            attn_implementation="flex_attention" if recipe.flex else None,  # SDPA, if the model has it
        )
        if recipe.four_bit:
            _quantise(model, device)
        model.requires_grad_(recipe.full).enable_input_require_grads()
        if recipe.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if recipe.rank:
            peft = peers.load("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **recipe.lora()))
    return _initialise(model, recipe).train()


def conversations(recipe: Recipe, count: int) -> list[tuple[Tensor, Tensor]]:
    """Token ids and labels. The lengths are exp(N(5.7, 0.7²)), and the first half of each has no labels."""
    draw, generator = random.Random(0).lognormvariate, torch.Generator().manual_seed(0)
    lengths = [min(max(int(draw(5.7, 0.7) * recipe.length / 2048), 4), recipe.length) for _ in range(count)]
    rows = [torch.randint(3, recipe.options["vocab_size"], (n,), generator=generator) for n in lengths]
    return [(ids, ids.masked_fill(torch.arange(len(ids)) < len(ids) // 2, -100)) for ids in rows]


def batches(recipe: Recipe, count: int) -> list[dict[str, Tensor]]:
    """The model's arguments for that many steps, on the CPU."""
    if recipe.lengths == "equal":
        shape, generator = (recipe.batch, recipe.length), torch.Generator().manual_seed(0)
        ids = torch.randint(recipe.options["vocab_size"], shape, generator=generator)
        return [{"input_ids": ids, "labels": ids}] * count
    rows = conversations(recipe, count * recipe.batch)
    return [_collate(rows[i : i + recipe.batch], recipe.lengths) for i in range(0, len(rows), recipe.batch)]


def _collate(rows: list[tuple[Tensor, Tensor]], lengths: str) -> dict[str, Tensor]:
    """The length is a multiple of 8, which attention's kernels prefer. Padding has the id 0."""
    ids, labels = ([row[i] for row in rows] for i in range(2))
    if lengths == "flat":
        spare = -sum(map(len, ids)) % 8
        positions = torch.cat([torch.arange(n) for n in (*map(len, ids), spare)])
        ids, labels, more = [torch.cat(ids)], [torch.cat(labels)], {"position_ids": positions[None]}
    width = -(-max(map(len, ids)) // 8) * 8
    input_ids = torch.stack([F.pad(x, (0, width - len(x))) for x in ids])
    padded_labels = torch.stack([F.pad(x, (0, width - len(x)), value=-100) for x in labels])
    more = more if lengths == "flat" else {"attention_mask": (input_ids != 0).long()}
    return {"input_ids": input_ids, "labels": padded_labels, **more}


def _config(recipe: Recipe) -> Any:
    return peers.load("transformers").AutoConfig.for_model(**recipe.options, use_cache=False)


def _quantise(model: Any, device: str) -> None:
    """NF4 with double quantisation, as `from_pretrained` would leave it. Experts as by `load_in_4bit`."""
    bnb = peers.load("bitsandbytes")
    _quantise_stacks(model)
    for name in [name for name, _ in model.named_modules() if name.endswith("_proj")]:
        weight = model.get_submodule(name).weight.data
        layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.nn.Params4bit(weight, False, quant_type="nf4", module=layer).to(device)
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


@torch.no_grad()
def _quantise_stacks(model: Any) -> None:
    """Each is drawn here, since `_initialise` cannot write to it. gpt-oss's are in MXFP4, as published."""
    for prefix, module in model.named_modules():
        for name in [name for name, x in module.named_parameters(recurse=False) if is_stack(module, x)]:
            weight = getattr(module, name)
            _seed(f"{prefix}.{name}")
            torch.cuda.empty_cache()  # or the packed weights would pin the freed stacks' larger blocks
            if model.config.model_type != "gpt_oss":
                setattr(module, name, quantised(module, weight.normal_(std=0.02)))
                continue
            experts, n_in, n_out = weight.shape
            blocks = torch.randint(256, (experts, n_out, n_in // 32, 16), dtype=torch.uint8)
            scales = torch.full(blocks.shape[:3], 127 - 7, dtype=torch.uint8)  # a deviation near 0.02
            stack = QuantisedStack(mxfp4_stack(blocks, scales), weight.dtype, transposed=True)
            setattr(module, name, torch.nn.Parameter(stack, requires_grad=False))


def _seed(name: str) -> None:
    torch.manual_seed(zlib.crc32(name.rpartition("model.")[2].replace(".base_layer", "").encode()))


@torch.no_grad()
def _initialise(model: Any, recipe: Recipe) -> Any:
    """Each weight is seeded by its name. B is not 0, or A would have no gradient to check."""
    for name, parameter in model.named_parameters():
        if isinstance(parameter, QuantisedStack):
            continue
        state = getattr(parameter, "quant_state", None)
        value = (
            parameter.data if state is None else torch.empty(state.shape, device=parameter.device).bfloat16()
        )
        _seed(name)
        if value.ndim == 1 and not name.endswith("bias"):
            value.fill_(1)
        else:
            value.normal_(std=0.002 if "lora_B" in name else 0.02)
        for ending, scale in recipe.scales:
            if name.endswith(ending):
                value.mul_(scale)
        if state is not None:
            quantise = peers.load("bitsandbytes.functional").quantize_4bit
            packed, new = quantise(value, blocksize=64, compress_statistics=True, quant_type="nf4")
            parameter.data.view(torch.uint8).copy_(packed)
            vars(state).update(vars(new))
    return model


def _from_unsloth(recipe: Recipe) -> Any:
    """Unsloth patches a model as it loads one, so it is given a checkpoint of zeros."""
    scratch = str(Path(tempfile.gettempdir(), f"gradbook-unsloth-{os.getpid()}"))
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1", UNSLOTH_COMPILE_LOCATION=scratch)
    loader = peers.load("unsloth").FastLanguageModel  # before transformers is imported
    checkpointing = {"use_gradient_checkpointing": recipe.checkpointing}
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, recipe.published_as)
        save_zeros(recipe, folder)
        model, _ = loader.from_pretrained(
            str(folder), recipe.length, torch.bfloat16, load_in_4bit=recipe.four_bit, **checkpointing
        )
        return loader.get_peft_model(model, **recipe.lora(), **checkpointing)


def save_zeros(recipe: Recipe, folder: Path) -> None:
    """The weights' file is sparse: it has a safetensors header, and then takes no disk."""
    transformers, config = peers.load("transformers"), _config(recipe)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors, end = {}, 0
    for name, x in model.named_parameters():
        tensors[name] = {"dtype": "BF16", "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **tensors}).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    tokenizer().save_pretrained(folder)


def tokenizer() -> Any:
    """It has only special tokens, since the recipes' text is ids already."""
    transformers, tokenizers = peers.load("transformers"), peers.load("tokenizers")
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(special.values())}, "<unk>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)
