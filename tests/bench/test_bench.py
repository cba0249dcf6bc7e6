import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

import gradbook as gb
from gradbook.bench import compiler, host, job, memory, peers, recipes, runner, suites, targets, train, tuning
from gradbook.bench.comparison import Candidate, Case, Comparison, Floor
from gradbook.bench.job import Settings
from gradbook.bench.worker import RemoteWorker
from gradbook.cli import main
from gradbook.measure import real_rows
from gradbook.measure.accuracy import gaussian
from gradbook.measure.results import Results, Row, Run, recorded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = Settings(device="cpu", tiny=True, rounds=2)


def square(x):
    return x * x


def compare(*entries):
    def make_inputs():
        return {
            "x": torch.randn(2**18, device=DEVICE, requires_grad=True),
            "dy": torch.ones(2**18, device=DEVICE),
        }

    case = Case("square", ("x",), ("dy",), square, entries, Floor(lambda inputs: inputs["dy"] + 1, 3))
    rows = Comparison("s", "n", make_inputs, (case,), Settings(device=DEVICE, rounds=4)).measure({})
    return {row.candidate: row for row in rows}


def test_a_wrong_or_failing_candidate_gets_no_time_and_the_rest_go_on():
    def raises(x):
        raise RuntimeError("no\nluck")

    rows = compare(
        Candidate("raises", raises),
        Candidate("wrong_value", lambda x: x * x + 1),
        Candidate("wrong_gradient", lambda x: x * x.detach()),
        Candidate("nan", lambda x: x * x * torch.nan),
        Candidate("gradbook", lambda x: x * x * 1.02),
        Candidate("missing", lambda x: peers.load("no_such_peer.ops")),
        Candidate("right", lambda x: x**2, every=2),
    )
    right = rows.pop("right")
    assert (right.failure, right.rounds) == (None, 2)
    assert right.ms > 0 and right.floor_ms > 0 and right["error"] < 1e-6
    assert all(row.ms is None for row in rows.values())
    assert rows.pop("raises").failure == "RuntimeError: no luck"
    assert rows.pop("missing").failure == "no_such_peer is not installed"
    assert all(row.failure.startswith("wrong result") for row in rows.values())


def test_a_candidate_that_overwrites_its_input_gets_fresh_copies():
    seen = []

    class Overwrites(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.sum().item())
            ctx.x = x.data
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return ctx.x.mul_(2 * dy)

    rows = compare(Candidate("peer", Overwrites.apply), Candidate("plain", square))
    assert len(seen) == 5 and len(set(seen)) == 1
    assert "overwrites_inputs" in rows["peer"].metrics and "overwrites_inputs" not in rows["plain"].metrics


@pytest.mark.gpu
def test_memory_is_the_peak_above_the_gradients():
    def hungry(x):
        torch.empty(64 * 2**20, dtype=torch.uint8, device=x.device)
        return x * x

    assert compare(Candidate("hungry", hungry))["hungry"].memory_mib == pytest.approx(64 - 1, abs=0.01)


def test_building_compiles_without_running_and_the_limit_raises():
    torch._dynamo.reset()
    count = torch.zeros(())
    function = compiler.Compiled(lambda x: x + count.add_(1))
    with compiler.strictly(), compiler.build_only():
        function(torch.ones(2))
    assert count == 0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(2)).tolist() == [2, 2]
    layer = torch.compile(square, **compiler.OPTIONS)
    with compiler.strictly(), torch._dynamo.config.patch(recompile_limit=1):
        layer(torch.ones(2))
        with pytest.raises(Exception, match="recompile_limit"):
            layer(torch.ones(3))
    torch._dynamo.reset()


def invented(figure):
    """A row for everything that a full run would measure."""
    rows = []
    for planned in suites.plan(Settings()):
        for case, who in planned.names:
            x = figure(case, who)
            metrics = dict.fromkeys(("tokens_per_s", "peak_gib", "share_of_limit", "gpu_ms", "error"), x)
            metrics |= dict.fromkeys(
                ("share_of_budget", "capture_s", *(f"reserved_gib.{i}" for i in "123")), x
            )
            metrics |= dict.fromkeys(
                ("host_ms", "share", "reserved_gib", "kept_mib", "packed", "replayed"), x
            )
            rows.append(
                Row(planned.suite, case, planned.shape, who, x, memory_mib=x, floor_ms=1, metrics=metrics)
            )
    return Results(tuple(Run(suite, "", {}, "", "", "") for suite in suites.BY_NAME), tuple(rows))


def test_a_full_run_measures_every_target():
    verdicts = targets.verdicts(invented(lambda case, who: 1.0))
    assert {verdict.suite for verdict in verdicts} == set(suites.BY_NAME)
    assert [v for v in verdicts if v.value is None and not v.what.startswith("real")] == []
    assert {verdict.suite for verdict in verdicts if verdict.stretch} == {"head", "trl", "layers", "train"}


def test_targets_are_judged_the_right_way_round():
    figures = {("default", "gradbook"): 1.1, ("default", "compile"): 1.0, ("default", "liger"): 3.0}
    figures |= {("half_ignored", "gradbook"): 0.55, ("workspace_128mib", "gradbook"): 2.0}
    figures |= {("rope", "gradbook"): 1.25, ("rope", "liger"): 1.0, ("qwen3-0.6b", "gradbook"): 6.0}
    found = {}
    for verdict in targets.verdicts(invented(lambda case, who: figures.get((case, who), 5.0))):
        found.setdefault(verdict.what, (pytest.approx(verdict.value), verdict.met))
    assert found["time / compile's"] == (1.1, False)
    assert found["time / three matmuls"] == (1.1, True)
    assert found["128 MiB workspace: speed / Liger's"] == (1.5, True)
    assert found["half ignored: time / default's"] == (0.5, True)
    assert found["rope: share of copy rate"] == (0.8, False)
    assert found["rope: time / best peer's"] == (1.25, False)
    assert found["qwen3-0.6b: speed / Liger's"] == (1.2, True)
    assert found["qwen3-0.6b: memory / Liger's"] == (1.2, False)


def run(**settings):
    latest = {r.run.suite: r for r in runner.run(replace(TINY, **settings), "abc", lambda *step: None)}
    return sum(latest.values(), Results())


def test_the_distil_suite_runs_and_measures_errors_on_saved_rows(tmp_path):
    real_rows.save(real_rows.RealRows("a model", *gaussian(16, 32, 64)[:3]), tmp_path / "rows.pt")
    results = run(
        suites=("distil",),
        candidates=("gradbook", "gradbook_4_chunks", "float32_logits"),
        rows=tmp_path / "rows.pt",
    )
    assert [row.failure for row in results if row.failure] == []
    errors = [verdict for verdict in targets.verdicts(results) if verdict.what.startswith("real")]
    assert len(errors) == 12 and all(verdict.met for verdict in errors)


def test_the_adapters_suite_checks_qlora_against_pefts_own():
    pytest.importorskip("bitsandbytes")
    results = run(suites=("adapters",), cases=("qlora-8b", "lora-gradients"), candidates=("gradbook",))
    assert [row.candidate for row in results.measured()] == ["eager", "gradbook"] * 2
    assert all(0 < row["error"] < 0.05 for row in results.select(candidate="gradbook"))


def test_the_memory_suite_checks_each_case_against_its_stock_model():
    results = run(suites=("memory",), cases=("full-4gib", "long-8b-offloaded"))
    assert results.measured().values("case") == ["full", "full-4gib", "long-8b", "long-8b-offloaded"]
    assert all(0 < row["error"] < 0.05 for row in results.select(candidate="gradbook"))


def test_the_host_and_sft_suites_check_packed_steps_against_the_stock_model():
    pytest.importorskip("trl")
    results = run(
        suites=("host", "sft"), cases=("chat", "chat-flat", "chat-300"), candidates=("gradbook_replay",)
    )
    ours = results.select(candidate="gradbook_replay").measured()
    assert [row.case for row in ours] == ["chat", "chat-flat", "chat-300", "chat"]
    assert all(row["error"] < 0.05 and row["tokens_per_s"] > 0 for row in ours)


def test_the_models_suite_checks_experts_against_the_stock_model():
    pytest.importorskip("bitsandbytes")
    results = run(suites=("models",), cases=("moe-chat", "oss-fits"), candidates=("gradbook",))
    assert [(row.case, row.candidate) for row in results.measured()] == [
        ("moe-chat", "eager"),
        ("moe-chat", "gradbook"),
        ("oss-fits", "gradbook"),
    ]
    assert 0 < results.one(case="moe-chat", candidate="gradbook")["error"] < 0.05


def test_no_step_is_in_two_suites():
    def step(planned):
        if isinstance(planned, train.Training):
            options = train.MODELS[planned.name] | {"tie_word_embeddings": True}
            return recipes.Recipe(options, planned.batch, planned.length, rank=0, full=True)
        if not isinstance(planned, memory.Budgeted):
            return planned.recipe
        budget = planned.case.activation_bytes if planned.candidate in tuning.OURS else None
        return planned.recipe._replace(full=planned.case.weights is not None, activation_bytes=budget)

    homes = {}
    for planned in suites.plan(Settings(suites=("train", "adapters", "memory", "host"))):
        if (planned.suite, *planned.names[0]) != ("memory", *memory.CHECK_ONLY):
            key = repr(step(planned)), planned.candidate
            assert homes.setdefault(key, planned.suite) == planned.suite, planned.names


def test_each_recorded_step_is_one_that_the_benchmark_still_has():
    names = ("train", "adapters", "memory", "host", "sft")
    planned = {(j.suite, j.shape, *j.names[0]) for j in suites.plan(Settings(suites=names))}
    assert {(r.suite, r.shape, r.case, r.candidate) for r in recorded() if r.suite in names} <= planned


def test_a_stock_model_that_only_checks_gets_no_row():
    pytest.importorskip("peft")
    (row,) = run(suites=("memory",), cases=("lora-8b",))
    assert row.candidate == "gradbook" and 0 < row["error"] < 0.05


@pytest.mark.parametrize(("suite", "case", "graphs"), [("host", "small", 1), ("adapters", "lora-8b", 2)])
def test_the_peer_with_cuda_graphs_compiles_ahead_and_agrees_with_the_stock_model(
    suite, case, graphs, monkeypatch
):
    pytest.importorskip("peft")
    torch._dynamo.reset()
    modes, backend = [], compiler.OPTIONS["backend"]

    def noting(graph, inputs, mode=None):
        modes.append(mode)
        return backend(graph, inputs, mode=mode)

    monkeypatch.setitem(compiler.OPTIONS, "backend", noting)
    stock, peer = suites.plan(replace(TINY, suites=(suite,), cases=(case,), candidates=(tuning.GRAPHS,)))
    peer.prepare()
    assert modes == ["reduce-overhead"] * graphs
    _, row = suites.BY_NAME[suite].finish(stock.measure({}) + peer.measure({}))
    assert row.failure is None and row["error"] < 0.05 and len(modes) == graphs
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("captures", "replays", "reason"),
    [(0, 0, "replayed 0 of 4"), (0, 3, "replayed 3 of 4"), (1, 4, "still capturing"), (0, 4, None)],
)
def test_steps_that_did_not_replay_their_graphs_get_no_time(captures, replays, reason, monkeypatch):
    class Graph:
        capture_begin = replay = lambda self: None

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    with compiler.counting_graphs() as calls:
        for name in ["capture_begin"] * captures + ["replay"] * replays:
            getattr(Graph(), name)()
    with pytest.raises(RuntimeError, match=reason) if reason else nullcontext():
        compiler.require_replayed(calls, 4)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reduce-overhead", None])
def test_the_peer_with_cuda_graphs_fails_without_them(mode, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(tuning.Tuning, "_mode", mode)
    recipe = host.CASES["small"][0].shrunk()
    (row,) = tuning.Tuning("host", "small", recipe, tuning.GRAPHS, Settings()).measure({})
    assert row["graphs"] == 2 if mode else "skipped CUDA graphs" in row.failure


def test_the_flattened_batch_is_given_to_flex_attention():
    pytest.importorskip("peft")
    recipe = host.CASES["chat-flex"][0].shrunk()
    assert recipes.build(recipe, "eager", "meta").config._attn_implementation == "flex_attention"
    rows = run(suites=("host",), cases=("chat-flex",), candidates=("compile",))
    assert rows.one(case="chat-flex").failure == "flex_attention has no backward on a CPU"


def test_every_kernel_suite_runs():
    names = ("head", "losses", "rows", "layers", "awkward", "accuracy")
    results = run(suites=names, candidates=("gradbook", "gradbook_fast"))
    assert results.values("suite") == list(names)
    assert [row for row in results if row.failure] == []
    assert all(row.ms > 0 for row in results if row.suite != "accuracy")
    assert 0 < results.one(case="confident")["share_of_limit"] < 1


def test_the_heads_that_need_no_gpu_agree_with_eager():
    candidates = ("gradbook_fp32", "compile_chunked", "liger_sm90")
    rows = {row.candidate: row for row in run(suites=("head",), cases=("default",), candidates=candidates)}
    assert rows["gradbook_fp32"].failure is None
    assert rows["compile_chunked"].failure in (None, f"torch {torch.__version__} has no auto-chunker")
    assert (
        peers.installed("cutlass") or rows["liger_sm90"].failure == "liger-kernel[cutedsl] is not installed"
    )


@pytest.mark.gpu
def test_the_auto_chunker_chunks_a_wide_head():
    if not hasattr(peers.load("torch._inductor.config"), "auto_chunker"):
        pytest.skip("this torch has no auto-chunker")
    x, weight, target, _ = gaussian(8192, 1024, 32768, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    peers.AutoChunkedHead()(x.requires_grad_(), weight.requires_grad_(), target).backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * 8192 * 32768  # less than the logits


def test_a_bug_in_an_op_is_recorded_as_one(monkeypatch):
    monkeypatch.setattr(gb, "swiglu", lambda gate, up: gate.relu() * up)
    results = run(suites=("layers",), cases=("swiglu",), candidates=("gradbook", "eager"))
    assert results.measured().values("candidate") == ["eager"]


def test_training_steps_agree_with_the_stock_model():
    pytest.importorskip("transformers")
    results = run(suites=("train",), cases=("qwen3-0.6b",), candidates=("gradbook",), rounds=13)
    assert results.measured().values("candidate") == ["eager", "gradbook"]
    ours = results.one(candidate="gradbook")
    assert ours.rounds == 12 and 0 < ours["error"] < 0.05
    assert ours["tokens_per_s"] == pytest.approx(32 / ours.ms * 1e3)


def test_a_patch_that_leaves_a_layer_unfused_gets_no_time(monkeypatch):
    pytest.importorskip("transformers")
    hf = peers.load("gradbook.hf")
    monkeypatch.setattr(hf, "patch", partial(hf.patch, head=False))
    results = run(suites=("train",), cases=("qwen3-0.6b",), candidates=("gradbook",))
    assert "the patch found no head" in results.one(candidate="gradbook").failure


def test_a_patched_model_with_compiled_layers_gets_a_time(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(compiler, "OPTIONS", {"backend": "eager"})
    results = run(suites=("train",), cases=("qwen3-0.6b",), candidates=("gradbook_compile",))
    assert results.one(candidate="gradbook_compile").failure is None


def test_a_wrong_training_step_gets_no_time():
    def row(candidate, loss=10.0, gradient=1.0):
        return Row(
            "train", "m", "s", candidate, 1.0, metrics={"loss": loss} | dict.fromkeys(train._PROBES, gradient)
        )

    rows = train.checked(
        [row("eager"), row("a", gradient=1.01), row("b", loss=9), row("c", gradient=torch.nan)]
    )
    assert [row.ms for row in rows] == [1, 1, None, None]
    assert rows[1].metrics == {"loss": 10, "error": pytest.approx(0.01)}
    assert train.checked([row("gradbook")])[0].failure.startswith("not checked")


def test_a_row_that_is_only_a_timing_still_needs_the_stock_loss():
    def row(candidate, loss, gradient, **more):
        metrics = {"loss": loss} | dict.fromkeys(train._PROBES, gradient) | more
        return Row("models", "m", "s", candidate, 1.0, metrics=metrics)

    rows = [
        row("eager", 10, 1),
        row("a", 10, 2, timing_only=1),
        row("b", 9, 2, timing_only=1),
        row("c", 10, 2),
    ]
    assert [row.ms for row in train.checked(rows)] == [1, 1, None, None]


def test_a_broken_context_is_told_apart_from_an_error(monkeypatch):
    def broken(device):
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr(job, "synchronize", broken)
    with pytest.raises(job.DeviceLost) as lost, job.guarded(("case", "peer"), {}, "cuda"):
        pass
    assert lost.value.args == ({("case", "peer"): "RuntimeError: illegal memory access"},)


def test_the_help_names_every_suite(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    assert ", ".join(suites.BY_NAME) in " ".join(capsys.readouterr().out.split())


def test_each_suite_of_whole_models_has_the_card_to_itself():
    jobs = dict(enumerate(suites.plan(replace(TINY, suites=("rows", "awkward", "memory", "host")))))
    phases = runner._phases(jobs)
    assert [{job.suite for job in phase.values()} for phase in phases] == [
        {"rows", "awkward"},
        {"memory"},
        {"host"},
    ]
    assert sorted(index for phase in phases for index in phase) == list(jobs)


@pytest.mark.parametrize(
    ("suite", "name"),
    [("memory", ("full", "eager")), ("fp8", ("full", "eager")), ("models", ("moe-fits", "gradbook"))],
)
def test_a_step_that_fills_the_card_waits_for_the_other_workers_to_end(suite, name):
    jobs = dict(enumerate(suites.plan(replace(TINY, suites=(suite,)))))
    order = runner._order(jobs)
    assert jobs[order[-1]].names == [name]
    assert sorted(order) == list(jobs)


def test_a_worker_process_is_replaced_after_it_dies():
    worker = RemoteWorker(replace(TINY, suites=("rows",), cases=("logsumexp",), candidates=("gradbook",)))
    try:
        worker.prepare([0])
        first = worker._process.pid
        worker._process.kill()
        with pytest.raises(ChildProcessError):
            worker.measure(0, {})
        (row,) = worker.measure(0, {})
        assert row.ms > 0 and worker._process.pid not in (first, os.getpid())
    finally:
        worker.close()


@pytest.mark.slow
def test_everything_runs_in_parallel_processes_with_torch_compile():
    pytest.importorskip("transformers")
    results = run(suites=tuple(suites.BY_NAME), jobs=2)
    ours = [row for row in results if row.candidate.startswith(("gradbook", "compile", "eager"))]
    assert {row.suite for row in ours} == set(suites.BY_NAME)
    assert {row.failure for row in ours} == {None, "flex_attention has no backward on a CPU"}
