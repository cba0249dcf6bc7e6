"""Train a small language model from nothing on a text file, with gradbook's layers and optimizer.

python examples/pretrain.py book.txt --out model.pt
python examples/pretrain.py book.txt --load model.pt --steps 0 --prompt "It was"
"""

import argparse
import math
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradbook as gb
from gradbook.terminal import CommandError
from gradbook.verify.text import read_text

VOCAB = 256  # a token is a byte
SHORTEST = 200  # the bytes of a document, at least
BALANCE = 0.01  # the weight of the loss that spreads tokens over the experts


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    experts: int
    top: int  # the experts of each token
    width: int  # of an expert
    rows: int  # windows of the text in a step
    length: int  # of a window


SIZES = {"tiny": Size(2, 64, 2, 4, 2, 64, 4, 128), "small": Size(8, 512, 8, 16, 2, 512, 16, 1024)}


class Block(nn.Module):
    """A layer that mixes tokens, then a mixture of experts."""

    def __init__(self, size: Size, attends: bool) -> None:
        super().__init__()
        self.top = size.top
        self.mixer_norm = gb.nn.RMSNorm(size.hidden)
        self.mixer: nn.Module = (
            gb.nn.Attention(size.hidden, size.heads)
            if attends
            else gb.nn.GatedDeltaNet(size.hidden, size.heads, key_dim=size.hidden // size.heads)
        )
        self.experts_norm = gb.nn.RMSNorm(size.hidden)
        self.router = nn.Linear(size.hidden, size.experts, bias=False)
        self.experts = gb.nn.Experts(size.experts, size.hidden, size.width)

    def forward(self, x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
        """The stream, and how unevenly the experts are used: 1 if all have an equal share."""
        x = x + self.mixer(self.mixer_norm(x), cu_seqlens=cu_seqlens)
        y = self.experts_norm(x)
        chances = self.router(y).softmax(-1, dtype=torch.float32)
        scores, ids = chances.topk(self.top)
        shares = torch.zeros_like(chances).scatter_(-1, ids, 1 / self.top).mean((0, 1))
        imbalance = len(shares) * (shares * chances.mean((0, 1))).sum()
        return x + self.experts(y, ids, scores), imbalance


class Model(nn.Module):
    """Every fourth layer attends, as does the last. The others use the delta rule."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, size.hidden)
        self.blocks = nn.ModuleList(
            Block(size, i % 4 == 3 or i == size.layers - 1) for i in range(size.layers)
        )
        self.norm = gb.nn.RMSNorm(size.hidden)
        self.head = nn.Linear(size.hidden, VOCAB, bias=False)

    def forward(self, ids: Tensor, cu_seqlens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last hidden states, and the layers' mean imbalance."""
        x, imbalances = self.embedding(ids), []
        for block in self.blocks:
            x, imbalance = block(x, cu_seqlens)
            imbalances.append(imbalance)
        return self.norm(x), torch.stack(imbalances).mean()


class Batch(NamedTuple):
    """One packed row. Its shapes are the same at every step, as a CUDA graph needs."""

    ids: Tensor
    targets: Tensor
    cu_seqlens: Tensor


class Corpus:
    """A text, cut into documents at its blank lines."""

    def __init__(self, text: bytes) -> None:
        self.tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.is_start = torch.zeros(len(text), dtype=torch.bool)
        documents = re.finditer(rb"(?s).{%d,}?\n[ \t]*\n|.+" % SHORTEST, text)
        self.is_start[[document.start() for document in documents]] = True

    def batch(self, size: Size) -> Batch:
        """Random windows, end to end. A sequence starts at each window and at each document."""
        at = torch.randint(len(self.tokens) - size.length, (size.rows, 1)) + torch.arange(size.length)
        targets = self.tokens[at + 1].long()  # a document's end predicts the next one's start, as in sampling
        is_start = self.is_start[at]
        is_start[:, 0] = True
        starts = is_start.flatten().nonzero()[:, 0].int()
        most = size.rows * (size.length // SHORTEST + 2)
        cu_seqlens = F.pad(starts, (0, most + 1 - len(starts)), value=at.numel())  # the rest are empty
        return Batch(self.tokens[at].long().view(1, -1), targets.view(1, -1), cu_seqlens)


class Trainer:
    """On a GPU the first step runs from Python, and the others replay one graph of all its kernels."""

    def __init__(self, model: Model, like: Batch) -> None:
        self.model = model
        device = model.head.weight.device
        self.batch = Batch(*(x.to(device, copy=True) for x in like))
        self.lr = torch.zeros((), device=device)  # a number would be baked into the graph
        self.loss = torch.zeros((), device=device)
        self.optimizer = gb.optim.AdamW(model.parameters(), self.lr, (0.9, 0.95), max_grad_norm=1.0)
        self.graph: torch.cuda.CUDAGraph | None = None

    def work(self) -> None:
        """Forward, backward and the update, on `self.batch`."""
        self.optimizer.zero_grad()
        hidden, imbalance = self.model(self.batch.ids, self.batch.cu_seqlens)
        loss = gb.linear_cross_entropy(hidden, self.model.head.weight, self.batch.targets)
        (loss + BALANCE * imbalance).backward()
        self.optimizer.step()
        self.loss.copy_(loss.detach())

    def step(self, batch: Batch, lr: float) -> None:
        for place, x in zip(self.batch, batch, strict=True):
            place.copy_(x, non_blocking=True)
        self.lr.fill_(lr)
        if self.graph is not None:
            self.graph.replay()
        elif self.lr.is_cuda:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.work()  # compiles the kernels, and makes the optimizer's state
            self.optimizer.zero_grad()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=stream):
                self.work()  # is recorded, and does not run
        else:
            self.work()


def train(model: Model, corpus: Corpus, size: Size, steps: int, peak_lr: float) -> None:
    trainer, start, shown = Trainer(model, corpus.batch(size)), time.perf_counter(), 0
    for step in range(1, steps + 1):
        rate = min(10 * step / steps, 1, 2 * (steps + 1 - step) / steps)  # up, level, and down
        trainer.step(corpus.batch(size), peak_lr * rate)
        if step in (1, steps) or step % math.ceil(steps / 20) == 0:
            loss, now = trainer.loss.item(), time.perf_counter()
            speed = (step - shown) * size.rows * size.length / (now - start)
            print(f"step {step} of {steps}: loss {loss:.3f}, {speed:,.0f} tokens/s", flush=True)
            start, shown = now, step


@torch.no_grad()
def sample(model: Model, prompt: str, count: int, length: int) -> str:
    """The prompt and `count` more bytes. The layers keep no cache, so each byte reads the window again."""
    ids = torch.tensor([list(prompt.encode())], device=model.head.weight.device)
    for _ in range(count):
        logits = model.head(model(ids[:, -length:])[0][:, -1])
        ids = torch.cat([ids, (logits.float() / 0.7).softmax(-1).multinomial(1)], 1)
    return bytes(ids[0].tolist()).decode(errors="replace")


def parse_arguments() -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--size", choices=SIZES, help="default: small on a GPU, and tiny on a CPU")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, help="default: 0.5 / the hidden size")
    parser.add_argument("--out", type=Path, help="a file for the trained model")
    parser.add_argument("--load", type=Path, help="start from the model in this file")
    parser.add_argument("--prompt", default="The ", help="what the sample starts with")
    parser.add_argument("--sample", type=int, default=200, help="how many bytes to add to the prompt")
    args = parser.parse_args()
    if args.steps < 0 or args.sample < 0 or not (args.lr is None or 0 < args.lr < math.inf):
        parser.error("--steps and --sample must be at least 0, and --lr above 0")
    if not args.prompt:
        parser.error("--prompt is empty, but the model needs a byte to start from")
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        parser.error(f"--out is {args.out}, but must be a file in a folder that exists")
    if args.load and (args.size or not args.load.is_file()):
        parser.error("--load must be a file that --out wrote, and takes the place of --size")
    try:
        return args, read_text(args.text).encode()
    except CommandError as error:
        parser.error(str(error))


def main() -> None:
    args, text = parse_arguments()
    on_gpu = torch.cuda.is_available()
    saved = torch.load(args.load, "cpu", weights_only=True) if args.load else None
    size = Size(**saved["size"]) if saved else SIZES[args.size or ("small" if on_gpu else "tiny")]
    if len(text) <= size.length:
        raise SystemExit(f"{args.text} has {len(text)} bytes, but needs more than {size.length}")
    steps_before = saved["steps"] if saved else 0
    torch.manual_seed(steps_before)  # so that further training sees other windows
    model = Model(size)
    if saved:
        model.load_state_dict(saved["model"])
    if on_gpu:
        model.to("cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float32)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(text):,} bytes of text")
    train(model, Corpus(text), size, args.steps, args.lr or 0.5 / size.hidden)
    if args.out:
        steps = steps_before + args.steps
        torch.save({"size": size._asdict(), "steps": steps, "model": model.state_dict()}, args.out)
    print(sample(model, args.prompt, args.sample, size.length))


if __name__ == "__main__":
    main()
