"""The built site in headless Chromium, served from a folder below the root, as GitHub Pages serves it."""

import functools
import json
import random
import re
import threading
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import gradbook as gb
from gradbook.bench import models
from gradbook_reference import budget, planner, step_memory
from gradbook_reference.layer_bytes import Family
from gradbook_reference.step_memory import Run
from site_tools import ROOT, built_site, need_modules, need_program, page_paths, run
from step_shapes import GEMMA4_12B, shapes_of

need_modules("playwright")
from playwright.sync_api import expect, sync_playwright  # noqa: E402

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1440, "height": 900}
OUTSIDE_CODE = """() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("code").forEach((code) => code.remove());
    return article.textContent;
}"""
COPY_EACH = """async () => {
    const copies = [];
    for (const button of document.querySelectorAll('article button[data-md-type="copy"]')) {
        const block = button.closest(".highlight");
        button.click();
        const copied = await navigator.clipboard.readText();
        copies.push([block.className, block.querySelector("code").textContent, copied]);
    }
    return copies;
}"""
NOT_RUN = {
    code.strip()
    for file in ROOT.glob("docs/**/*.md")
    for code in re.findall(r"<!-- not run: .+ -->\s+```python\n([^`]*)", file.read_text(encoding="utf-8"))
}
expect.set_options(timeout=60_000)


class Handler(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/book") if path.startswith("/book/") else "/nowhere")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    path = need_program("chromium", "chromium-browser", "google-chrome")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def root(browser, tmp_path_factory):
    handler = functools.partial(Handler, directory=built_site(tmp_path_factory.getbasetemp()))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book/"
        server.shutdown()


@pytest.fixture
def page(browser, root):
    """A page on which any console error, missing file or outside request fails the test."""
    # Without motion, the header is not caught halfway between two widths.
    page, faults = browser.new_page(base_url=root, viewport=DESKTOP, reduced_motion="reduce"), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    yield page
    page.close()
    assert not faults


def figures(text):
    return [float(number.replace("−", "-")) for number in re.findall(r"−?\d+(?:\.\d+)?", text)]


def in_full_suite_only(path):
    """The lessons share a template, and so do the API's pages. A few will do outside the full suite."""
    samples = ("lessons/04", "lessons/17", "lessons/24", "api/losses", "api/your-own-op")
    return path.startswith(("lessons/", "api/")) and not path.startswith(samples)


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * in_full_suite_only(path)) for path in page_paths()],
    ids=lambda path: path or "home",
)
def test_a_page_loads_cleanly_and_fits_a_phone_and_what_it_copies_runs(page, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size(PHONE)
    page.goto(f"./{path}")
    expect(page.locator(".gb-explorable:not(:has(form))")).to_have_count(0)
    page.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
    page.evaluate("document.fonts.ready.then(() => {})")
    assert "$$" not in page.evaluate(OUTSIDE_CODE)
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    copies = page.evaluate(COPY_EACH)
    if path.startswith(("lessons/", "api/", "install/")):
        examples = page.locator(
            "article :is(.language-python, .language-pycon, .language-sh):not(.doc-signature)"
        )
        assert len(copies) == examples.count(), "an example needs a name that the page does not define"
    for kind, shown, copied in copies:
        check_copy(kind, shown.strip(), copied)


def check_copy(kind, shown, copied):
    if "language-pycon" in kind:
        assert all(line[4:] in copied for line in shown.splitlines() if line.startswith(">>> "))
    else:
        assert copied.endswith(shown)
    if "language-sh" in kind:
        run("bash", "-n", input=copied)
    elif "language-py" in kind:
        file = Path(f"pasted_{zlib.crc32(copied.encode())}.py").resolve()  # Triton reads a kernel's source
        file.write_text(copied + "\n", encoding="utf-8")
        code = compile(copied, file, "exec")
        if shown not in NOT_RUN:
            need_modules(*["transformers"] * ("transformers" in copied))
            exec(code, {"__name__": "__main__"})


def test_panes_stand_side_by_side_and_stack_on_a_phone(page):
    page.goto("lessons/04_swiglu/")
    panes = page.locator(".gb-panes:has(.gb-pane + .gb-pane)").first.locator(".gb-pane")
    left, right = (panes.nth(i).bounding_box() for i in range(2))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.set_viewport_size(PHONE)
    above, below = (panes.nth(i).bounding_box() for i in range(2))
    assert above["x"] == below["x"] and above["y"] + above["height"] <= below["y"]


def test_pointing_at_an_equation_lights_its_lines_in_both_panes(page):
    page.goto("lessons/04_swiglu/")
    lit = page.locator(".gb-source .gb-line.gb-lit")
    page.locator('.gb-equation[id][data-eq~="dgate"]').first.hover()
    for package in ("gradbook_reference.", "gradbook.fused."):
        pane = f'.gb-pane[data-source^="{package}"]'
        expect(page.locator(f".gb-source {pane} .gb-lit").first).to_contain_text("a_slope")
        expect(page.locator(f".gb-peek {pane} .gb-lit").first).to_be_in_viewport()
    assert all("dgate" in line.get_attribute("data-eq").split() for line in lit.all())
    assert lit.first.evaluate("(line) => getComputedStyle(line).backgroundColor") != "rgba(0, 0, 0, 0)"
    page.locator("h1").hover()
    expect(lit).to_have_count(0)
    expect(page.locator(".gb-peek")).to_be_hidden()
    page.locator('.gb-equation[id][data-eq~="dgate"]').first.focus()
    expect(lit).not_to_have_count(0)


def test_an_equation_lights_the_lines_of_the_cells_that_compute_it(page):
    page.goto("lessons/05_whole_op/")
    page.locator("#eq-2").hover()
    lines = ["tl.store(DX + at, dy * s, mask)  # (2)", "tl.store(DG + at, dy * x * s * (1 - s), mask)  # (2)"]
    for place in ".gb-cell", ".gb-peek":
        assert [x.strip() for x in page.locator(f"{place} .gb-lit").all_text_contents()] == lines
    expect(page.locator(".gb-peek .gb-lit").last).to_be_in_viewport()
    page.locator("h1").hover()
    page.locator(".gb-cell-line").first.hover()
    expect(page.locator(".gb-equation[id].gb-lit")).to_have_id("eq-1")


def test_on_a_phone_live_equations_are_listed_their_pop_up_scrolls_and_pictures_enlarge(page):
    page.set_viewport_size(PHONE | {"height": 600})
    page.goto("lessons/11_cross_entropy/")
    live = page.locator(".gb-equation[id][data-eq] .gb-number").all_inner_texts()
    assert live and page.locator(".gb-live a").all_inner_texts() == live
    equation, peek = page.locator("#eq-6"), page.locator(".gb-peek")
    equation.evaluate("(equation) => equation.scrollIntoView({ block: 'center' })")
    equation.click()
    expect(peek).to_be_in_viewport(ratio=0.99)
    assert peek.evaluate("(peek) => peek.scrollHeight > peek.clientHeight"), "choose a longer one"
    box, touch = peek.bounding_box(), page.context.new_cdp_session(page)
    for step in range(12):  # a finger, drawn up the panel
        finger = {"x": 200, "y": box["y"] + box["height"] * (1 - (step + 1) / 13)}
        kind = "touchMove" if step else "touchStart"
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(peek.locator(".gb-line").last).to_be_in_viewport(ratio=0.99)
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Enlarge").first.click()
    assert (
        page.locator(".gb-figure").first.evaluate("(svg) => svg.getScreenCTM().a") * 9 >= 12
    )  # a 9 pt label
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_tap_shows_the_triton_lines_which_stay_lit_and_a_second_tap_closes_the_pop_up(browser, root):
    with browser.new_context(base_url=root, viewport=PHONE, has_touch=True) as phone:
        page = phone.new_page()
        page.goto("./")
        equation, peek = page.locator(".gb-equation[data-eq]").first, page.locator(".gb-peek")
        equation.evaluate("(equation) => equation.scrollIntoView({ block: 'center' })")
        equation.tap()
        triton = '.gb-pane[data-source^="gradbook.fused."] .gb-lit'
        expect(peek.locator(triton).first).to_be_in_viewport(timeout=5_000)
        peek.tap(timeout=5_000)
        expect(peek).to_be_hidden()
        assert page.url == root
        touch = phone.new_cdp_session(page)
        for kind, y in ("touchStart", 200), ("touchMove", 180), ("touchMove", 100):
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert page.locator(f".gb-source {triton}").count()


def test_on_a_phone_a_wide_table_keeps_its_row_names_and_titles_in_view(page):
    page.set_viewport_size(PHONE)
    page.goto("models/")
    name = page.locator('table[data-kind="figures"] td').first
    name.scroll_into_view_if_needed()
    scroll = """(cell) => {
        const frame = cell.closest(".md-typeset__scrollwrap");
        frame.scrollLeft = frame.scrollWidth;
        return frame.scrollLeft;
    }"""
    assert name.evaluate(scroll) > 100, "choose a wider table"
    expect(name).to_be_in_viewport(ratio=0.99, timeout=5_000)
    page.get_by_role("cell", name="llama", exact=True).evaluate("(cell) => cell.scrollIntoView(false)")
    expect(page.get_by_role("columnheader", name="replay")).to_be_in_viewport(timeout=5_000)


def test_the_fonts_load_and_pictures_follow_the_dark_scheme(page):
    ink = "(svg) => getComputedStyle(svg.querySelector('text')).fill"
    page.goto("./")
    loaded = """async () =>
        [...(await document.fonts.ready)].filter((f) => f.status == "loaded").map((f) => f.family)"""
    assert {"KaTeX_Math", "Inter", "Source", "JetBrains"} <= {
        x.strip('"').split()[0] for x in page.evaluate(loaded)
    }
    assert max(figures(page.locator(".gb-figure").first.evaluate(ink))) < 64
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_attribute("data-md-color-scheme", "slate")
    assert min(figures(page.locator(".gb-figure").first.evaluate(ink))) > 192


@pytest.mark.parametrize("query", ["linear_logprobs", "logprobs"])
def test_search_finds_a_function_by_its_name_or_a_part(page, query):
    page.goto("install/")
    page.get_by_role("textbox", name="Search").press_sequentially(query)
    expect(page.locator('.md-search-result a[href$="#gradbook.linear_logprobs"]').first).to_be_visible()


@pytest.mark.parametrize(
    ("query", "address"),
    [
        ("OOM", "#out-of-memory-what-to-set"),
        ("VRAM", "#out-of-memory-what-to-set"),
        ("out of memory", "#out-of-memory-what-to-set"),
        ("activation_bytes", "/memory/"),
        ("check_op", "/your-own-op/"),
    ],
)
def test_the_first_result_of_a_search_is_the_manual_s(page, query, address):
    page.goto("install/")
    page.get_by_role("textbox", name="Search").press_sequentially(query)
    first = page.locator(".md-search-result__item").first
    expect(first.locator(f'a[href*="{address}"]').first).to_be_visible(timeout=10_000)


def planned(problem, workspace):
    try:
        plan = planner.plan(problem, workspace)
    except ValueError as error:
        return {"least": int(str(error).split()[-1])}
    return dict(zip(["schedule", "step", "scratchBytes", "fp32Dw"], plan, strict=True))


def test_the_calculator_plans_as_the_library_does(page):
    pick = random.Random(0)

    def size(most):
        return pick.choice(
            [int(2 ** pick.uniform(0, most)), 2 ** pick.randint(1, most) + pick.randint(-1, 1)]
        )

    cases = []
    for _ in range(1500):
        options = pick.choice([2, 4]), pick.choice([None, 1, planner.PARTIAL_SUMS]), pick.random() < 0.7
        p = planner.Problem(size(20), size(14), size(19), *options)
        edges = [p.narrowest_block_bytes, p.fp32_dw_bytes + p.token_bytes]
        edges += [chunk * p.token_bytes for chunk in (p.least_chunk, planner.BREAK_EVEN)]
        cases += [(p, workspace) for workspace in (None, size(36), pick.choice(edges) + pick.randint(-1, 1))]
    page.goto("explore/memory/")
    script = """async (cases) => {
        const { plan } = await import("../../assets/planner.js");
        const one = ([[tokens, hidden, vocab, logitBytes, partialSums, fast], workspace]) =>
            plan({ tokens, hidden, vocab, logitBytes, partialSums, fast }, workspace);
        return JSON.stringify(JSON.parse(cases).map(one));
    }"""
    found = json.loads(page.evaluate(script, json.dumps(cases)))
    for case, plan in zip(cases, found, strict=True):
        assert plan == planned(*case), case
    assert len({(plan.get("schedule"), plan.get("fp32Dw")) for plan in found}) == 4, (
        "an outcome was never met"
    )


def in_js(values):
    """A NamedTuple, as the scripts name its fields."""
    return {re.sub(r"_(.)", lambda m: m[1].upper(), name): x for name, x in values._asdict().items()}


def random_step(pick):
    def coin():
        return pick.random() < 0.5

    def sizes(*limits):
        return tuple(pick.randint(1, most) for most in limits)

    model = budget.Decoder(*sizes(80, 8192, 30000, 64, 8, 256, 250_000), coin())
    experts = sizes(8, 4) if coin() else (0, 0)
    mixers = pick.choice([(None, None), (sizes(16, 32, 128), None), (None, sizes(4, 512))])
    family = Family(*experts, pick.randint(0, 3), coin(), coin(), pick.randint(1, 6), *mixers)
    batch = int(2 ** pick.uniform(8, 17)), pick.randint(1, 8192)
    options = pick.random() < 0.2, coin(), coin(), pick.choice([None, 16, 8]), *sizes(64, 8)
    run = Run(pick.choice(step_memory.TRAININGS), *batch, *options)
    return model, run, pick.choice([16, 24, 80, 141]) * 2**30, family, pick.randint(0, 2**30)


def test_the_calculator_totals_a_step_as_the_library_does(page):
    pick = random.Random(0)
    cases = [random_step(pick) for _ in range(500)]
    page.goto("explore/memory/")
    script = """async (cases) => {
        const { step } = await import("../../assets/step-memory.js");
        return JSON.stringify(JSON.parse(cases).map((given) => step(...given)));
    }"""
    given = [[in_js(x) if isinstance(x, tuple) else x for x in case] for case in cases]
    found = json.loads(page.evaluate(script, json.dumps(given)))
    for case, got in zip(cases, found, strict=True):
        assert got == (wanted := step_memory.step(*case))._asdict() | {
            "total": wanted.total,
            "card": wanted.card,
        }, case
    assert len({frozenset(got["levels"]) for got in found}) >= 5, "a kind of plan was never met"
    assert any(got["replay"] for got in found)

    page.get_by_role("combobox", name="Training").select_option("QLoRA")
    for label, value in ("Tokens in each", "65536"), ("Sequences", "1"), ("Card, GiB", "17"):
        page.get_by_label(label).fill(value)
    expect(total := page.locator(".gb-total")).to_contain_text("It does not fit")
    page.get_by_label("Offload").check()
    expect(total).to_contain_text("It fits")
    wanted = step_memory.step(budget.Decoder(), Run("qlora", 65536, 65536, offload=True), 16 * 2**30)
    expect(total).to_have_attribute("data-bytes", str(wanted.total))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen3 30B-A3B", models.QWEN3_MOE),
        ("gpt-oss 20B", models.GPT_OSS),
        ("Qwen3.5 4B", models.QWEN3_5),
        ("Gemma 4 12B", GEMMA4_12B),
    ],
)
def test_the_calculator_has_the_newer_models_and_counts_replays_pool(page, name, options):
    page.goto("explore/memory/")
    page.get_by_role("combobox", name="Model").select_option(name)
    page.get_by_role("combobox", name="Training").select_option("QLoRA")
    page.get_by_label("Checkpointing").check()
    (model, family), total = shapes_of(options), page.locator(".gb-total")
    run = Run("qlora", 8192, 2048, checkpointing=True, replay=True, moment_bits=16, expert_rank=4)
    wanted = step_memory.step(model, run, 79 * 2**30, family)
    assert wanted.replay
    expect(total).to_have_attribute("data-bytes", str(wanted.total))
    page.get_by_label("Card, GiB").fill(re.search(r"a card of (\d+)\sGiB", total.inner_text())[1])
    expect(total).to_contain_text("It fits")
    expect(page.locator(".gb-notes")).to_contain_text("not replayed")
    expect(total).to_have_attribute("data-bytes", str(wanted.total - wanted.replay))


def test_the_calculator_counts_each_optimizer(page):
    page.goto("explore/memory/")
    for name, bits in ("gradbook's, 8-bit moments", 8), ("PyTorch's AdamW", None), ("gradbook's AdamW", 16):
        page.get_by_role("combobox", name="Optimizer").select_option(name)
        wanted = step_memory.step(budget.Decoder(), Run("bf16", 8192, 2048, moment_bits=bits), 79 * 2**30)
        expect(page.locator(".gb-total")).to_have_attribute("data-bytes", str(wanted.total))
        expect(page.get_by_text("rounds small updates away")).to_have_count(int(bits is None))


def test_the_calculator_names_the_least_card_and_promises_no_close_fit(page):
    page.goto("explore/memory/")
    page.get_by_role("combobox", name="Training").select_option("QLoRA")
    page.get_by_label("Sequences").fill("8")
    page.get_by_label("Tokens in each").fill("8192")
    total, card = page.locator(".gb-total"), page.get_by_label("Card, GiB")
    least = int(re.search(r"a card of (\d+)\sGiB", total.inner_text())[1])
    tensors = step_memory.step(budget.Decoder(), Run("qlora", 65536, 8192), 0).total / 2**30
    assert tensors + 1.5 < least < 1.2 * tensors
    for size, verdict in (
        (least, "It fits"),
        (least - 1, "It may not fit"),
        (int(tensors) - 1, "It does not fit"),
    ):
        card.fill(str(size))
        expect(total).to_contain_text(verdict)


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_the_calculators_verdict_is_in_view_beside_its_first_field(page, size):
    page.set_viewport_size(size)
    page.goto("explore/memory/")
    page.get_by_label("Card, GiB").evaluate("(field) => field.scrollIntoView({ block: 'center' })")
    expect(page.locator(".gb-total")).to_be_in_viewport(ratio=0.99, timeout=5_000)


def test_the_calculator_responds(page):
    def shows(problem, workspace, text):
        plan = page.locator(".gb-plan")
        expect(plan).to_have_attribute("data-bytes", str(planner.plan(problem, workspace).scratch_bytes))
        expect(plan).to_contain_text(text)

    page.goto("explore/memory/")
    shows(planner.Problem(8192, 4096, 128256), None, "Precompute")
    page.get_by_role("combobox", name="Model").select_option("Gemma 2 2B")
    page.get_by_label("Tokens in each").fill("16384")  # in each of 4 sequences
    gemma = planner.Problem(65536, 2304, 256000)
    shows(gemma, None, "Precompute")
    page.get_by_label("Frozen weight").check()
    shows(gemma._replace(partial_sums=None), None, "2 matrix products")
    page.get_by_label("Frozen weight").uncheck()
    page.get_by_role("slider", name="Workspace").fill("6")
    expect(page.locator("output")).to_have_text("128 MiB")
    shows(gemma, 128 * 2**20, "Recompute")
    page.get_by_role("slider", name="Workspace").fill("0")
    expect(page.locator(".gb-problem")).to_contain_text("at least 2 MiB")
    page.get_by_label("Tokens in each").fill("-3")
    expect(page.locator(".gb-problem")).to_contain_text("whole number")


def test_the_calculator_says_when_it_holds_all_the_logits_and_keeps_its_inputs_on_back(page):
    page.goto("explore/memory/")
    result = page.locator(".gb-result")
    expect(result).to_contain_text("Only the blue piece")
    page.get_by_role("combobox", name="Model").select_option("Gemma 2 2B")
    page.get_by_label("Tokens in each").fill("512")
    page.get_by_label("Frozen weight").check()
    expect(result).to_contain_text("all of them exist at once")
    before = result.text_content()
    page.goto("explore/rope/")
    page.go_back()
    expect(page.get_by_label("Tokens in each")).to_have_value("512")
    expect(result).to_have_text(before)


def test_the_stepper_follows_its_block_on_a_phone(page):
    page.set_viewport_size(PHONE)
    page.goto("explore/logsumexp/")
    page.get_by_label("The row").fill(" ".join(map(str, range(1000, 1024))))
    for _ in range(5):
        page.get_by_role("button", name="Next block").click()
        page.locator(".gb-terms").scroll_into_view_if_needed()
        for end in (page.locator(".gb-now").first, page.locator(".gb-now").last):
            expect(end).to_be_in_viewport(ratio=0.9)


def test_the_dials_product_is_right_to_its_last_digit(page):
    page.goto("explore/rope/")
    expect(page.locator(".gb-working")).to_contain_text("radians")
    every_setting = """(form) => [...Array(65 * 8).keys()].map((n) => {
        [form.elements.position.value, form.elements.pair.value] = [n >> 3, n % 8];
        form.dispatchEvent(new Event("input", { bubbles: true }));
        return document.querySelectorAll(".gb-working > span")[1].textContent;
    })"""
    for line in page.locator(".gb-controls").evaluate(every_setting):
        position, rate, angle = figures(line)
        assert abs(position * rate - angle) <= 0.0005 + 1e-12, line


def test_the_stepper_arrives_at_logsumexp_on_every_example(page):
    page.goto("explore/logsumexp/")
    working, row = page.locator(".gb-working"), page.get_by_label("The row")
    for example, block in enumerate([4, 8, 2]):
        page.get_by_label("Example").select_option(index=example)
        page.get_by_label("Block size").select_option(str(block))
        u = torch.tensor([float(word) for word in row.input_value().split()], dtype=torch.float64)
        for _ in u.split(block)[1:]:
            assert "NaN" not in "".join(working.locator("b").all_inner_texts())
            page.get_by_role("button", name="Next block").click()
        assert figures(working.locator("b").last.inner_text()) == pytest.approx(
            [u.logsumexp(0).item()], abs=1e-4
        )
    page.get_by_role("button", name="Back").click()
    expect(working).not_to_contain_text("result")
    row.fill("1 two 3")
    expect(page.locator(".gb-problem")).to_be_visible()
    expect(page.locator("output")).to_be_empty()


def test_the_dial_turns_as_rope_does_and_backward_undoes_it(page):
    def shown(line):
        return torch.tensor(figures(page.locator(".gb-working > span").nth(line).inner_text())).view(2, 2)

    page.goto("explore/rope/")
    page.get_by_role("slider", name="Position").fill("37")
    page.get_by_role("slider", name="Pair").fill("2")
    (x, y), (dy, dx) = shown(3), shown(5)
    q = x.repeat(8).view(1, 1, 1, 16).requires_grad_()
    turned, _ = gb.rope(
        q, q, *gb.nn.RotaryEmbedding(16, interleaved=True)(torch.tensor([37])), interleaved=True
    )
    turned.backward(dy.repeat(8).view_as(q))
    torch.testing.assert_close(y, turned.detach().view(8, 2)[2], atol=1e-3, rtol=0)
    torch.testing.assert_close(dx, q.grad.view(8, 2)[2], atol=1e-3, rtol=0)
    page.get_by_role("checkbox", name="Give backward y").check()
    assert torch.equal(shown(5), torch.stack([y, x]))
    page.locator(".gb-dials svg").first.click(position={"x": 130, "y": 10})  # straight up
    assert shown(3)[1].tolist() == pytest.approx([0, x.norm().item()], abs=0.06)


def test_the_map_of_tiles_visits_what_attentions_kernel_does(page, monkeypatch):
    need_modules("triton")
    from gradbook.fused import attention_settings
    from gradbook.measure.traffic import trace

    page.goto("explore/attention/")
    expect(page.locator(".gb-working")).to_contain_text("136, where the whole matrix has 256")
    page.get_by_label("Lengths").fill("300 0 70")
    page.get_by_role("slider", name="Window").fill("144")
    monkeypatch.setitem(attention_settings.HOPPER, 64, {"out": attention_settings.Tiles(64, 64, 4, 1)})
    q, k, v = (torch.randn(1, 370, 1, 1) for _ in range(3))
    for causal in True, False:
        page.get_by_role("checkbox", name="Causal").set_checked(causal)
        with gb.backend("interpret"), trace() as traffic:
            gb.attention(
                q, k, v, cu_seqlens=torch.tensor([0, 300, 300, 370]).int(), window=144, causal=causal
            )
        loads = [touch for touch in traffic.kernels[-1].touches if touch.tensor == "K"]
        assert page.locator(".gb-tiles g rect").count() == len(loads)
    page.get_by_label("Lengths").fill("-3")
    expect(page.get_by_role("alert")).to_be_visible()
