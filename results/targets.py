"""What gradbook aims for on an H100, as ratios within one run. `gradbook.bench.targets` loads this file."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

from gradbook.bench import attention, delta, distil, experts, fp8, fp8_quality, head, layers, memory, quality
from gradbook.bench.targets import Verdict
from gradbook.measure.accuracy import PATHS
from gradbook.measure.catalogue import ops
from gradbook.measure.delta_rule import REGIMES
from gradbook.measure.results import Results, Row

_MAIN = [str(shape) for shape in head.MAIN_SHAPES]
_REPLAY = "gradbook_replay"
_MEAN = "geometric mean"


def _shapes(case: str, tiny_call: bool = False) -> list[str]:
    """The shapes at which an op of the catalogue is timed."""
    ((op, bench),) = [(op, op.bench) for op in ops() if op.bench and op.function_name == case]
    shapes = [(layers.TINY_CALL_TOKENS, *bench.shapes[0][1:])] if tiny_call else bench.shapes
    return [layers.shape_name(op, *shape) for shape in shapes]


class _Judge:
    """Judges one suite. Lookups return a function of the shape, so a missing row affects one verdict."""

    def __init__(self, results: Results, suite: str) -> None:
        self.results, self.suite = results.select(suite=suite), suite

    def row(self, case: str, shape: str, candidate: str = "gradbook") -> Row:
        return self.results.one(case=case, shape=shape, candidate=candidate)

    def figure(self, case: str, name: str, candidate: str = "gradbook") -> Callable[[str], float]:
        return lambda shape: self.row(case, shape, candidate)[name]

    def over(
        self, case: str, peer: str, name: str = "ms", peer_case: str = "", ours: str = "gradbook"
    ) -> Callable[[str], float]:
        return lambda at: self.row(case, at, ours)[name] / self.row(peer_case or case, at, peer)[name]

    def mean_times_floor(self, case: str) -> Callable[[str], float]:
        return lambda _: statistics.geometric_mean(self.row(case, shape).times_floor for shape in _MAIN)

    def over_fastest_peer(self, case: str, shape: str) -> float:
        rows = self.results.select(case=case, shape=shape).measured()
        times = [row["ms"] for row in rows if not row.candidate.startswith("gradbook")]
        return self.row(case, shape)["ms"] / sorted(times)[0]

    def speed_over_peers(self, case: str, ours: str, *also: str) -> Callable[[str], float]:
        """Against the fastest peer in that case, or in those others."""

        def ratio(shape: str) -> float:
            rows = [
                row
                for name in (case, *also)
                for row in self.results.select(case=name, shape=shape).measured()
            ]
            speeds = sorted(row["tokens_per_s"] for row in rows if not row.candidate.startswith("gradbook"))
            return self.row(case, shape, ours)["tokens_per_s"] / speeds[-1]

        return ratio

    def __call__(
        self, what: str, shapes: list[str], measure: Callable[[str], float], goal: str, stretch: bool = False
    ) -> Iterator[Verdict]:
        relation, limit = goal.split()
        for shape in shapes:
            try:
                value = measure(shape)
            except (LookupError, ZeroDivisionError):
                value = None
            yield Verdict(self.suite, what, shape, value, relation, float(limit), stretch)


def _head(judge: _Judge) -> Iterator[Verdict]:
    short, long, odd, longest = map(str, (head.SHORT, head.LONG, head.ODD, head.LONGEST))
    usual = head.LONGEST._replace(tokens=8192)
    time, memory = judge.over("default", "compile"), judge.over("default", "compile", "memory_mib")
    over_default = partial(judge.over, peer="gradbook", peer_case="default")

    def copies_of_dw(shape: str) -> float:
        _, hidden, vocab = map(int, shape.split("x"))
        frozen, default = (judge.row(case, shape)["memory_mib"] for case in ("frozen_weight", "default"))
        return max(frozen - default, 0) * 2**20 / (2 * hidden * vocab)

    def growth(figure: str, shape: str) -> float:
        return judge.row("long_sequence", shape)[figure] / judge.row("default", str(usual))[figure]

    def time_per_token(shape: str) -> float:
        return growth("ms", shape) * usual.tokens / head.LONGEST.tokens

    def speed_over_liger(shape: str) -> float:
        return 1 / judge.over("workspace_128mib", "liger", peer_case="default")(shape)

    yield from judge("time / compile's", [*_MAIN, short, long], time, "≤ 1.02")
    yield from judge("time / three matmuls", [_MEAN], judge.mean_times_floor("default"), "≤ 1.12")
    yield from judge("time / three matmuls", [_MEAN], judge.mean_times_floor("default"), "≤ 1.05", True)
    yield from judge("memory / compile's", [*_MAIN, long], memory, "≤ 0.30")
    yield from judge("memory / compile's", [short], memory, "≤ 1.1")
    yield from judge("128 MiB workspace: speed / Liger's", _MAIN, speed_over_liger, "≥ 1.2")
    yield from judge("half ignored: time / default's", _MAIN, over_default("half_ignored"), "≤ 0.60")
    yield from judge("frozen weight: time / default's", _MAIN, over_default("frozen_weight"), "≤ 0.72")
    yield from judge("frozen weight: dW allocated (0 or 1)", _MAIN, copies_of_dw, "< 0.5")
    yield from judge("softcap: time / compile's", _MAIN, judge.over("softcap", "compile"), "≤ 1")
    yield from judge("odd vocabulary: time / compile's", [odd], time, "≤ 1")
    yield from judge("time for each token / that at 8,192", [longest], time_per_token, "≤ 1.10")
    # A long call throttles the card, and its bare matmuls throttle alike.
    over_floor = partial(growth, "times_floor")
    yield from judge("time / three matmuls, over that at 8,192", [longest], over_floor, "≤ 1.10")


def _losses(judge: _Judge) -> Iterator[Verdict]:
    over_plain = judge.over("z_loss_token_weights", "gradbook", peer_case="plain")
    yield from judge("z-loss, token weights: time / plain's", _MAIN, over_plain, "≤ 1.05")
    for case in ("label_smoothing", "class_weights", "excluded_class", "l2warp"):
        yield from judge(f"{case}: time / compile's", _MAIN, judge.over(case, "compile"), "≤ 1.10")
        memory = judge.over(case, "compile", "memory_mib")
        yield from judge(f"{case}: memory / compile's", _MAIN, memory, "≤ 0.30")
    for case, floor, time, mib in (
        ("logprobs", "three matmuls", "≤ 1.55", "≤ 300"),
        ("logprobs_no_grad", "one matmul", "≤ 1.25", "≤ 150"),
    ):
        yield from judge(f"{case}: time / {floor}", [_MEAN], judge.mean_times_floor(case), time)
        yield from judge(f"{case}: MiB", _MAIN, judge.figure(case, "memory_mib"), mib)


def _trl(judge: _Judge) -> Iterator[Verdict]:
    for case in ("sft", "policy"):
        time, memory = judge.over(case, "trl"), judge.over(case, "trl", "memory_mib")
        for shapes, stretch in (_MAIN[:1], False), (_MAIN[1:2], True):
            yield from judge(f"{case}: time / TRL's", shapes, time, "≤ 1", stretch)
            yield from judge(f"{case}: memory / TRL's", shapes, memory, "≤ 0.333", stretch)


def _rows(judge: _Judge) -> Iterator[Verdict]:
    for case in ("cross_entropy", "logsumexp"):
        share = judge.figure(case, "share_of_floor")
        yield from judge(f"{case}: share of copy rate", _shapes(case), share, "≥ 0.90")


def _layers(judge: _Judge) -> Iterator[Verdict]:
    shares = {"rms_norm": 0.88, "add_rms_norm": 0.88, "rms_norm_rope": 0.88, "rope": 0.92}
    for case, least in (shares | {"swiglu": 0.98, "geglu": 0.98, "situ_glu": 0.92}).items():
        shapes = _shapes(case)
        share = judge.figure(case, "share_of_floor")
        yield from judge(f"{case}: share of copy rate", shapes, share, f"≥ {least}")
        if least < 0.93:
            yield from judge(f"{case}: share of copy rate", shapes, share, "≥ 0.93", True)
        yield from judge(
            f"{case}: time / best peer's", shapes, partial(judge.over_fastest_peer, case), "≤ 1.02"
        )
    for case, least in ("causal_conv1d", 0.85), ("gated_rms_norm", 0.9):
        share = judge.figure(case, "share_of_floor")
        yield from judge(f"{case}: share of copy rate", _shapes(case), share, f"≥ {least}")
    for case in ("rms_norm", "add_rms_norm", "rope", "rms_norm_rope", "swiglu", "geglu", "situ_glu"):
        shapes = _shapes(case, tiny_call=True)
        for peer in ("compile",) if case == "situ_glu" else ("compile", "liger"):  # Liger has no SiTU
            yield from judge(f"{case}: wall time / {peer}'s", shapes, judge.over(f"tiny_{case}", peer), "< 1")


def _awkward(judge: _Judge) -> Iterator[Verdict]:
    def names(shapes: list[tuple[int, int]]) -> list[str]:
        return [f"{tokens}x{width}" for tokens, width in shapes]

    share = judge.figure("rms_norm", "share_of_floor")
    yield from judge("rms_norm: share of copy rate", names(layers.AWKWARD["rms_norm"]), share, "≥ 0.85")
    for case in ("cross_entropy", "logsumexp"):
        time = partial(judge.over_fastest_peer, case)
        yield from judge(f"{case}: time / best peer's", names(layers.AWKWARD[case]), time, "≤ 1.02")
    tiny, wall = names(layers.TINY_LOSSES), partial(judge.over_fastest_peer, "tiny_cross_entropy")
    yield from judge("cross_entropy: wall time / best peer's", tiny, wall, "≤ 1")
    for peer in ("compile", "liger"):
        yield from judge(
            f"cross_entropy: wall time / {peer}'s", tiny, judge.over("tiny_cross_entropy", peer), "≤ 1"
        )


def _train(judge: _Judge) -> Iterator[Verdict]:
    small, large = ["1x2048"], ["8x2048"]
    model = "qwen3-0.6b"
    speed = partial(judge.over, model, name="tokens_per_s")
    yield from judge(f"{model}: speed / Liger's", large, speed("liger"), "≥ 1.05")
    yield from judge(f"{model}: speed / compile's", large, speed("compile"), "≥ 0.95")
    yield from judge(f"{model}: speed / compile's", large, speed("compile"), "> 1", True)
    yield from judge(f"{model}: memory / Liger's", large, judge.over(model, "liger", "peak_gib"), "≤ 1")
    yield from judge(f"{model}: speed / stock's", small, speed("eager"), "> 1")
    both = speed("compile", ours="gradbook_compile")
    yield from judge(f"{model}, compiled: speed / compile's", small + large, both, "≥ 1")


def _adapters(judge: _Judge) -> Iterator[Verdict]:
    small, large = ["4x2048"], ["2x2048"]
    over_frozen = judge.over("lora", "gradbook", "gpu_ms", peer_case="lora-frozen")
    yield from judge("lora: GPU time / the frozen model's", small, over_frozen, "≤ 1.15")
    yield from judge("lora: peak GiB", small, judge.figure("lora", "peak_gib"), "≤ 10.9")
    for ours, how in ("gradbook", ""), (_REPLAY, ", replayed"):
        for case, shapes in ("lora", small), ("lora-8b", large), ("qlora-8b", large):
            yield from judge(
                f"{case}{how}: speed / best peer's", shapes, judge.speed_over_peers(case, ours), "≥ 1.15"
            )
            if case == "qlora-8b":
                yield from judge(
                    f"{case}{how}: peak GiB", large, judge.figure(case, "peak_gib", ours), "≤ 7.6"
                )
            else:
                memory = judge.over(case, "compile", "peak_gib", ours=ours)
                yield from judge(f"{case}{how}: memory / compile's", shapes, memory, "≤ 1")
        with_dropout = judge.over("lora-dropout", ours, peer_case="lora", ours=ours)
        yield from judge(f"lora, dropout 0.05{how}: time / without", small, with_dropout, "≤ 1.08")
    auto = judge.speed_over_peers("lora-8b-auto", _REPLAY, "lora-8b")
    yield from judge('lora-8b, "auto" and replayed: speed / best checkpointed peer\'s', large, auto, "≥ 1.45")
    error = judge.over("lora-gradients", "eager", "error")
    yield from judge("bf16 gradients: error / PEFT's", ["1x1024"], error, "≤ 1.1")


def _memory(judge: _Judge) -> Iterator[Verdict]:
    full = ["8x2048"]

    def speed(case: str, shape: str) -> float:
        return 1 / judge.over_fastest_peer(case, shape)

    def over_compile(case: str, shape: str) -> float:
        """Against any mix of two of the compiler's settings with that peak, or else against its leanest."""
        ours, rows = judge.row(case, shape), [judge.row(name, shape, "compile") for name in memory.COMPILED]
        peak = max(ours["peak_gib"], min(row["peak_gib"] for row in rows))
        lean = [(row["peak_gib"], row["ms"]) for row in rows if row["peak_gib"] <= peak]
        rich = [(row["peak_gib"], row["ms"]) for row in rows if row["peak_gib"] > peak]
        mixes = [t + (u - t) * (peak - m) / (n - m) for m, t in lean for n, u in rich]
        return min(mixes + [t for _, t in lean]) / ours["ms"]

    yield from judge("mixed: speed / best peer's", full, partial(speed, "mixed"), "≥ 1.05")
    yield from judge("full: speed / best peer's", full, partial(speed, "full"), "≥ 1.05")
    yield from judge("full: speed / Liger's", full, judge.over("full", "liger", "tokens_per_s"), "≥ 1.05")
    over_plain = judge.over("full", "gradbook", "tokens_per_s", ours=_REPLAY)
    yield from judge("full, with pack and replay: speed / that without", full, over_plain, "≥ 1")
    yield from judge("full: memory / Liger's", full, judge.over("full", "liger", "peak_gib"), "≤ 0.82")
    over_kept = judge.over("full", "gradbook", "tokens_per_s", peer_case="full-norms-kept")
    yield from judge("full: speed / that with norms' outputs kept", full, over_kept, "≥ 0.99")
    for case in memory.BUDGETS:
        yield from judge(
            f"{case}: speed / compile's at that memory", full, partial(over_compile, case), "> 1"
        )
        for goal in ("≤ 1", "≥ 0.8"):
            yield from judge(f"{case}: kept / budget", full, judge.figure(case, "share_of_budget"), goal)
    yield from judge(
        "qlora-8b, offloaded: peak GiB", ["1x65536"], judge.figure("longest-8b", "peak_gib"), "≤ 15"
    )
    over_resident = judge.over("long-8b-offloaded", "gradbook", peer_case="long-8b")
    yield from judge("long-8b: time offloaded / not", ["1x16384"], over_resident, "≤ 1.05")


def _host(judge: _Judge) -> Iterator[Verdict]:
    chat, small, short = ["8xany"], ["1x1024"], ["1x2048"]
    cold = partial(judge.figure, "chat-300", candidate=_REPLAY)

    def busy(case: str) -> Callable[[str], float]:
        return lambda shape: judge.row(case, shape, _REPLAY)["gpu_ms"] / judge.row(case, shape, _REPLAY)["ms"]

    def reserved(shape: str) -> float:
        return max(cold(f"reserved_gib.{third}")(shape) for third in (1, 2, 3))

    def growth(shape: str) -> float:
        return cold("reserved_gib.3")(shape) / max(cold(f"reserved_gib.{third}")(shape) for third in (1, 2))

    over_any_batch = judge.speed_over_peers("chat", _REPLAY, "chat-flat", "chat-flex")
    yield from judge("chat: speed / best peer's", chat, over_any_batch, "≥ 2.7")
    yield from judge("small: speed / best peer's", small, judge.speed_over_peers("small", _REPLAY), "≥ 2.5")
    yield from judge("short: speed / best peer's", short, judge.speed_over_peers("short", _REPLAY), "≥ 1.1")
    yield from judge("chat: share of the step that the GPU works", chat, busy("chat"), "≥ 0.85")
    yield from judge("small: share of the step that the GPU works", small, busy("small"), "≥ 0.75")
    over_stock = judge.over("short", "eager", "tokens_per_s")
    yield from judge("short, without pack and replay: speed / stock's", short, over_stock, "> 1")
    yield from judge("300 chat batches: seconds in captures", chat, cold("capture_s"), "≤ 20")
    yield from judge("300 chat batches: most GiB reserved", chat, reserved, "≤ 6")
    yield from judge("300 chat batches: reserved in the last 100 / before", chat, growth, "≤ 1")


def _pretrain(judge: _Judge) -> Iterator[Verdict]:
    over = partial(judge.over, "pretrain", "compile_graphs", ours=_REPLAY)
    yield from judge("speed / torch.compile's with CUDA graphs", ["16x1024"], over("tokens_per_s"), "≥ 1.5")
    yield from judge("reserved / torch.compile's with CUDA graphs", ["16x1024"], over("reserved_gib"), "< 1")


def _sft(judge: _Judge) -> Iterator[Verdict]:
    yield from judge(
        "chat: speed / the stock trainer's", ["8xany"], judge.speed_over_peers("chat", _REPLAY), "≥ 2"
    )


def _accuracy(judge: _Judge) -> Iterator[Verdict]:
    for case in ("gaussian", "confident", "real"):
        shapes = judge.results.select(case=case).values("shape") or ["any"]
        for candidate in PATHS:
            path, used = candidate.removeprefix("gradbook_"), judge.figure(case, "share_of_limit", candidate)
            yield from judge(f"{case}, {path}: error / limit", shapes, used, "≤ 1")


def _distil(judge: _Judge) -> Iterator[Verdict]:
    main = [str(distil.MAIN)]
    for case in distil.BETAS:
        time = "≤ 1.4" if case == "jsd" else "≤ 1.3"
        yield from judge(f"{case}: time / four matmuls", main, judge.figure(case, "times_floor"), time)
        if case != "jsd":
            yield from judge(f"{case}: MiB", main, judge.figure(case, "memory_mib"), "≤ 1126")
        speed = judge.over(case, "gradbook_376mib", ours="liger")
        yield from judge(f"{case}, 376 MiB workspace: speed / Liger's", main, speed, "≥ 1.3")
    over_one_target = judge.over("sparse", "gradbook", peer_case="one_target")
    yield from judge("sparse teacher: time / linear_cross_entropy's", main, over_one_target, "≤ 1.15")
    for case in (f"{loss}_{distance}" for loss in distil.BETAS for distance in distil.DISTANCES):
        shapes = judge.results.select(case=case).values("shape") or ["any"]
        for name in ("dX", "dW"):
            error = judge.over(case, "float32_logits", f"{name}.norm", ours="gradbook_4_chunks")
            yield from judge(
                f"real, {case}: {name}'s error / that with float32 logits", shapes, error, "≤ 1.5"
            )


def _attention(judge: _Judge) -> Iterator[Verdict]:
    for case, shapes in ("dense", attention.DENSE), ("chat", attention.PACKED):
        time = judge.over(case, "flash2")
        yield from judge(f"{case}: time / FlashAttention 2's", list(map(str, shapes)), time, "≤ 0.9")
    time = judge.over("dense", "flash2")
    yield from judge("heads of 256: time / FlashAttention 2's", [str(attention.WIDE)], time, "≤ 1.1")
    speed = judge.over("dense", "gradbook", ours="efficient")
    yield from judge("heads of 512: speed / PyTorch's", [str(attention.WIDEST)], speed, "≥ 2.5")
    time = judge.over("window", "gradbook", peer_case="sinks")
    yield from judge("window of 128: time / with no window", [str(attention.GPT_OSS)], time, "≤ 0.25")
    compared = list(map(str, attention.COMPARED_WITH_FLOAT64))
    for name in attention.RESULTS:
        error = judge.over(f"error_{name}", "flash2", "error")
        yield from judge(f"{name}: error / FlashAttention 2's", compared, error, "≤ 1.1")


def _delta(judge: _Judge) -> Iterator[Verdict]:
    shapes = list(map(str, delta.QWEN))
    yield from judge("the rule: time / fla's", shapes, judge.over("rule", "fla"), "≤ 1")
    padded = judge.over("padded", "gradbook", peer_case="rule")
    yield from judge("1,000 empty sequences: time / with none", shapes, padded, "≤ 1.1")
    for regime in REGIMES:
        error = judge.figure(f"error_{regime}", "error")
        what = f"{regime.replace('_', ' ')}: largest error against float64"
        yield from judge(what, [str(delta.COMPARED_WITH_FLOAT64)], error, "≤ 0.01")


def _experts(judge: _Judge) -> Iterator[Verdict]:
    shapes = [str(shape) for shape in experts.SHAPES]
    for case in ("trained", "frozen"):
        over_floor = judge.figure(case, "times_floor")
        yield from judge(f"{case}: time / bare grouped matmuls", shapes, over_floor, "≤ 1.25")
    yield from judge("MiB kept for backward", shapes[:1], judge.figure("trained", "kept_mib"), "≤ 200")
    over_frozen = judge.over("lora", "gradbook", peer_case="frozen")
    yield from judge("rank 16: time / frozen", shapes, over_frozen, "≤ 1.25")


def _ladder(judge: _Judge) -> Iterator[Verdict]:
    shipped = judge.over("rungs", "gradbook_7_own_sum", ours="gradbook_8_shipped")
    yield from judge("shipped RMSNorm: time / the last plain rung's", _shapes("rms_norm")[:1], shipped, "≤ 1")


def _models(judge: _Judge) -> Iterator[Verdict]:
    def best_peer(case: str, shape: str) -> Row:
        rows = judge.results.select(case=case, shape=shape).measured()
        peers = [row for row in rows if not row.candidate.startswith("gradbook")]
        return sorted(peers, key=lambda row: row["tokens_per_s"])[-1]

    def over_best_peer(case: str, name: str) -> Callable[[str], float]:
        return lambda shape: judge.row(case, shape, _REPLAY)[name] / best_peer(case, shape)[name]

    shapes = {"moe": "4x2048", "moe-lora": "2x2048", "hybrid": "2x2048", "oss": "1x4096"}
    speeds = {"moe": 1.15, "moe-lora": 1.8, "moe-chat": 2.5, "oss": 2.2, "gemma-chat": 2}
    speeds |= {"hybrid": 2, "hybrid-chat": 3, "hybrid-moe-chat": 2.5}
    for case, speed in speeds.items():
        at = [shapes.get(case, "8xany")]
        yield from judge(
            f"{case}: speed / best peer's", at, judge.speed_over_peers(case, _REPLAY), f"≥ {speed}"
        )
        if case == "moe":
            yield from judge("moe: reserved / best peer's", at, over_best_peer(case, "reserved_gib"), "≤ 1")
        if case in ("moe-lora", "moe-chat"):
            memory = judge.over(case, "unsloth", "peak_gib", ours=_REPLAY)
            yield from judge(f"{case}: memory / Unsloth's", at, memory, "≤ 1")
        if case in ("oss", "hybrid"):
            yield from judge(f"{case}: memory / best peer's", at, over_best_peer(case, "peak_gib"), "≤ 1")
    in_4_bits = judge.over("moe-lora-4bit", _REPLAY, peer_case="moe-lora", ours=_REPLAY)
    yield from judge("moe-lora: time in 4 bits / in 16", ["2x2048"], in_4_bits, "≤ 1.3")
    tokens = judge.figure("gemma-chat", "tokens_per_s", _REPLAY)
    yield from judge("gemma-chat: tokens/s", ["8xany"], tokens, "≥ 21000")
    for case, cap in ("moe-fits", 22), ("oss-fits", 15):
        yield from judge(f"{case}: reserved GiB", ["1x4096"], judge.figure(case, "reserved_gib"), f"≤ {cap}")
    cold = judge.figure("hybrid-cold", "ms", _REPLAY)
    yield from judge("hybrid: ms to the first step's end, from an empty cache", ["2x2048"], cold, "≤ 45000")
    for name in "packed", "replayed":
        figure = judge.figure("hybrid-moe-chat", name, _REPLAY)
        yield from judge(f"hybrid-moe-chat: {name}", ["8xany"], figure, "≥ 1")


def _optimizer(judge: _Judge) -> Iterator[Verdict]:
    step, lora, full = ["146-tensors"], ["448-tensors"], ["8x2048"]

    def over_mixed(case: str, name: str) -> Callable[[str], float]:
        def ratio(shape: str) -> float:
            peers = sorted(
                judge.results.select(case="mixed", shape=shape).measured(), key=lambda row: row["ms"]
            )
            return judge.row(case, shape)[name] / peers[0][name]

        return ratio

    for ours, form, suffix, speed in ("gradbook", 16, "", 1.7), ("gradbook_8bit", 8, "-8bit", 2.2):
        share = judge.figure("step", "share_of_floor", ours)
        yield from judge(f"{form} bits: share of copy rate", step, share, "≥ 0.90")
        over_flash = judge.over("step", ours, ours="flashoptim")
        yield from judge(f"{form} bits: speed / FlashOptim's", step, over_flash, f"≥ {speed}")
        for name, what in ("ms", "time"), ("host_ms", "host's time"):
            over_torch = judge.over("step-lora", "torch", name, ours=ours)
            yield from judge(f"{form} bits, LoRA: {what} / PyTorch's", lora, over_torch, "≤ 1")
        for name, what, goal in ("tokens_per_s", "speed", "≥ 1.3"), ("peak_gib", "memory", "≤ 1.1"):
            ratio = over_mixed("full" + suffix, name)
            yield from judge(f"{form} bits, full: {what} / best peer's on mixed", full, ratio, goal)
        reserved = judge.figure("fits" + suffix, "reserved_gib")
        yield from judge(f"{form} bits, Llama 3.1 8B: reserved GiB", ["1x4096"], reserved, "≤ 79")


def _quality(judge: _Judge) -> Iterator[Verdict]:
    def mean_share(rate: str, ours: str) -> Callable[[str], float]:
        cases = [f"{rate}-seed{seed}" for seed in quality.SEEDS[rate]]
        return lambda shape: statistics.mean(judge.row(case, shape, ours)["share"] for case in cases)

    for rate in quality.SEEDS:
        for ours, form in ("gradbook", 16), ("gradbook_8bit", 8):
            share = mean_share(rate, ours)
            yield from judge(f"{form} bits, rate {rate}: gain / float32's", ["300x128"], share, "≥ 0.98")


def _fp8(judge: _Judge) -> Iterator[Verdict]:
    def over_best(case: str, ours: str, is_peer: Callable[[str], bool]) -> Callable[[str], float]:
        def ratio(shape: str) -> float:
            rows = judge.results.select(case=case, shape=shape).measured()
            speeds = sorted(row["tokens_per_s"] for row in rows if is_peer(row.candidate))
            return judge.row(case, shape, ours)["tokens_per_s"] / speeds[-1]

        return ratio

    def is_bf16_peer(name: str) -> bool:
        return not name.startswith("gradbook") and name not in fp8.IN_FP8

    goals = [("full", "8x2048", 1.35, 1.0), ("full-8b", "4x2048", 1.35, 1.0)]
    goals += [("lora-8b", "2x2048", 1.5, 1.1), ("qlora-8b", "2x2048", 1.6, 1.1)]
    for case, shape, speed, room in goals:
        ours = "gradbook_fp8_replay" if "lora" in case else "gradbook_fp8"
        ratio = over_best(case, ours, is_bf16_peer)
        yield from judge(f"{case}: speed in FP8 / best bf16 peer's", [shape], ratio, f"≥ {speed}")
        ratio = judge.over(case, fp8.IN_FP8[ours], "peak_gib", ours=ours)
        yield from judge(f"{case}: memory in FP8 / ours in bf16", [shape], ratio, f"≤ {room}")
    for case, shape, speed in ("full", "8x2048", 1.18), ("full-8b", "4x2048", 1.1):
        ratio = over_best(case, "gradbook_fp8", lambda name: name.startswith("torchao"))
        yield from judge(f"{case}: speed in FP8 / torchao's best", [shape], ratio, f"≥ {speed}")


def _fp8_quality(judge: _Judge) -> Iterator[Verdict]:
    for case in fp8_quality.CASES:
        share = judge.figure(case, "share", "gradbook_fp8")
        yield from judge(f"{case}: gain in FP8 / bf16's", ["300x128"], share, "≥ 0.95")


_BY_SUITE = {
    "head": _head,
    "losses": _losses,
    "trl": _trl,
    "rows": _rows,
    "layers": _layers,
    "awkward": _awkward,
    "ladder": _ladder,
    "accuracy": _accuracy,
    "distil": _distil,
    "attention": _attention,
    "delta": _delta,
    "experts": _experts,
    "train": _train,
    "adapters": _adapters,
    "host": _host,
    "models": _models,
    "pretrain": _pretrain,
    "sft": _sft,
    "memory": _memory,
    "optimizer": _optimizer,
    "quality": _quality,
    "fp8": _fp8,
    "fp8_quality": _fp8_quality,
}


def verdicts(results: Results) -> list[Verdict]:
    """Every target of the suites that the results hold, beside what was measured."""
    suites = [suite for suite in results.values("suite") if suite in _BY_SUITE]
    return [verdict for suite in suites for verdict in _BY_SUITE[suite](_Judge(results, suite))]
