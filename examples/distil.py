"""Distil a Hugging Face causal language model into a copy with fewer layers, on a text file.

python examples/distil.py book.txt --layers 10 --steps 100 --out student
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gradbook as gb
import gradbook.hf
from gradbook.terminal import CommandError
from gradbook.verify.text import read_text

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a text file")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument(
    "--layers", type=int, default=10, help="how many of the teacher's the student starts from"
)
parser.add_argument(
    "--beta", type=float, default=0.0, help="0 is forward KL, 1 reverse KL, and between is JSD"
)
parser.add_argument("--out", type=Path, help="a folder for the student")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()
for name in "steps", "batch", "lr":
    if not 0 < vars(args)[name] < math.inf:
        parser.error(f"--{name} is {vars(args)[name]}, but must be above 0")
if not 0 <= args.beta <= 1:
    parser.error(f"--beta is {args.beta}, but must be from 0 to 1")
if args.out and any(path.is_file() for path in (args.out, *args.out.parents)):
    parser.error(f"--out must be a folder, but {args.out} is a file or lies under one")
try:
    text = read_text(args.text)
except CommandError as error:
    parser.error(str(error))

config = AutoConfig.from_pretrained(args.model)
if config.model_type != "llama":  # other families may scale or cap their logits, or mix kinds of layer
    parser.error(f"--model is a {config.model_type}, but this example cuts down a llama")
if not 1 <= args.layers <= config.num_hidden_layers:
    parser.error(f"--layers is {args.layers}, but must be from 1 to {config.num_hidden_layers}")
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if not 1 <= args.length <= len(tokens):
    parser.error(f"--length is {args.length}, but must be from 1 to the {len(tokens)} tokens of {args.text}")
windows = tokens.unfold(0, args.length, 1)

device = "cuda" if torch.cuda.is_available() else "cpu"
teacher = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).eval()
# The student starts as the teacher's embedding, head and evenly spaced layers.
kept = torch.linspace(0, config.num_hidden_layers - 1, args.layers).round().int().tolist()
config.num_hidden_layers = args.layers
student = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).train()
student.load_state_dict(teacher.state_dict(), strict=False)
for layer, index in zip(student.model.layers, kept, strict=True):
    layer.load_state_dict(teacher.model.layers[index].state_dict())
for model in (student, teacher):
    gradbook.hf.patch(model, head=False)  # the layers; the heads are called below

torch.manual_seed(0)
optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr)
# A GPU with no bf16, such as a T4, trains in float16, whose gradients underflow unless the loss is scaled.
use_float16 = device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
scaler = torch.amp.GradScaler(device, enabled=use_float16)
for step in range(1, args.steps + 1):
    ids = windows[torch.randint(len(windows), (args.batch,))].to(device)
    with torch.autocast(device, torch.float16 if use_float16 else torch.bfloat16, enabled=device == "cuda"):
        with torch.no_grad():
            teacher_hidden = teacher.model(ids, use_cache=False).last_hidden_state
        hidden = student.model(ids, use_cache=False).last_hidden_state
        loss = gb.linear_divergence(
            hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight, beta=args.beta
        )
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step in (1, args.steps) or step % 10 == 0:
        print(f"step {step}: divergence {loss.item():.3f}")

if args.out:
    student.save_pretrained(args.out)  # an ordinary checkpoint: loading it does not need gradbook
    tokenizer.save_pretrained(args.out)
