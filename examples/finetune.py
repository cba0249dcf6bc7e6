"""Fine-tune a Hugging Face causal language model on a text file, with gradbook's kernels.

python examples/finetune.py book.txt --steps 100 --out tuned
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradbook as gb
import gradbook.hf
from gradbook.terminal import CommandError
from gradbook.verify.text import read_text

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a text file")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--out", type=Path, help="a folder for the tuned model")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument(
    "--dtype", choices=["bfloat16", "float32"], help="of the weights; bfloat16 if the GPU has it"
)
parser.add_argument("--moment-bits", type=int, choices=[16, 8], default=16, help="8 saves 2 bytes a weight")
args = parser.parse_args()
for name in "steps", "batch", "lr":
    if not 0 < vars(args)[name] < math.inf:
        parser.error(f"--{name} is {vars(args)[name]}, but must be above 0")
if args.length < 2:
    parser.error(f"--length is {args.length}, but must be at least 2: each token predicts the next")
if args.out and any(path.is_file() for path in (args.out, *args.out.parents)):
    parser.error(f"--out must be a folder, but {args.out} is a file or lies under one")
try:
    text = read_text(args.text)
except CommandError as error:
    parser.error(str(error))

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
windows = tokens.unfold(0, args.length, 1)

device = "cuda" if torch.cuda.is_available() else "cpu"
has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
dtype = args.dtype or ("bfloat16" if has_bf16 else "float32")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).train()
print(gradbook.hf.patch(model))

torch.manual_seed(0)
# On bfloat16 weights, PyTorch's AdamW would round most of these updates away.
optimizer = gb.optim.AdamW(model.parameters(), args.lr, moment_bits=args.moment_bits, max_grad_norm=1.0)
# A GPU with no bf16, such as a T4, trains in float16, whose gradients underflow unless the loss is scaled.
autocast = device == "cuda" and dtype == "float32"
use_float16 = autocast and not has_bf16
scaler = torch.amp.GradScaler(device, enabled=use_float16)
for step in range(1, args.steps + 1):
    ids = windows[torch.randint(len(windows), (args.batch,))].to(device)
    with torch.autocast(device, torch.float16 if use_float16 else torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step in (1, args.steps) or step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if args.out:
    model.save_pretrained(args.out)  # an ordinary checkpoint: loading it does not need gradbook
    tokenizer.save_pretrained(args.out)
