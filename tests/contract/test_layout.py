"""The shape of the code: twins that match, and imports that point one way."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from gradbook.backends import Implementation, implementation

ROOT = Path(__file__).parents[2]

TWINS = {name: kind for name, kind in Implementation.__annotations__.items() if name != "Loss"}

# Each part may import those before it, and the libraries beside it.
LAYERS = {
    "gradbook_reference": (),
    "gradbook.runtime": ("triton", "numpy"),
    "gradbook.fused": ("triton",),
    "gradbook.backends": (),
    "gradbook.head": (),
    "gradbook.ops": (),
}
# Each folder or file of these two may import those before it.
ORDERS = {
    "ops": ("core", "layers", "linear", "experts", "losses", "mixers", "head"),
    "hf": (
        "core",
        "linear",
        "layers",
        "head",
        "memory",
        "step",
        "settings",
        "report",
        "patching",
        "trainers",
        "stored",
    ),
}
TOOLS = ("gradbook.lab", "gradbook.bench", "gradbook.verify")


@pytest.mark.parametrize("module", [*TWINS, "Loss"])
def test_a_twin_has_the_signature_of_its_reference(module):
    pytest.importorskip("triton")
    reference, twin = (getattr(implementation(fused), module) for fused in (False, True))
    names = [name for name in vars(TWINS.get(module, twin)) if not name.startswith("_")]
    assert names
    for name in names:
        assert getattr(twin, name).__module__.startswith("gradbook.fused")
        assert inspect.signature(getattr(twin, name)) == inspect.signature(getattr(reference, name))


def sources(part):
    stem = ROOT / ("reference" if part == "gradbook_reference" else "kernels") / part.replace(".", "/")
    paths = list(stem.rglob("*.py")) if stem.is_dir() else [stem.with_suffix(".py")]
    return [path.read_text(encoding="utf-8") for path in paths]


def imports(part):
    """The full name of everything that a package or a module imports, the standard library aside."""
    names = set()
    for node in (node for source in sources(part) for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this check"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.split(".")[0] not in sys.stdlib_module_names}


def within(names, parts):
    return {name for name in names if any(f"{name}.".startswith(f"{part}.") for part in parts)}


@pytest.mark.parametrize("part", LAYERS)
def test_imports_point_one_way(part):
    names, below = imports(part), list(LAYERS)[: list(LAYERS).index(part) + 1]
    assert names
    assert names - within(names, ["torch", *below, *LAYERS[part]]) == set()


@pytest.mark.parametrize("package", ORDERS)
def test_every_part_has_its_place_in_the_order(package):
    found = {path.stem for path in (ROOT / "kernels/gradbook" / package).iterdir()}
    assert found - {"__init__", "__pycache__"} == set(ORDERS[package])


@pytest.mark.parametrize(
    ("package", "part"), [(package, part) for package in ORDERS for part in ORDERS[package]]
)
def test_a_part_imports_only_those_before_it(package, part):
    order = ORDERS[package]
    names = within(imports(f"gradbook.{package}.{part}"), [f"gradbook.{package}"])
    allowed = [f"gradbook.{package}.{name}" for name in order[: order.index(part) + 1]]
    assert names
    assert names - within(names, allowed) == set()


@pytest.mark.parametrize("package", ORDERS)
def test_the_files_import_each_other_in_no_circle(package):
    paths = (ROOT / "kernels/gradbook" / package).glob("*/[!_]*.py")
    modules = [f"gradbook.{package}.{path.parent.name}.{path.stem}" for path in paths]
    graph = {}
    for module in modules:
        names = imports(module)
        graph[module] = [other for other in modules if within(names, [other])]
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # which raises CycleError, with the circle


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_uses_measure_and_no_other_tool(tool):
    assert within(imports(tool), set(TOOLS) - {tool}) == set()
    assert within(imports(tool), ["gradbook.measure"])


def test_measure_uses_no_tool():
    assert within(imports("gradbook.measure"), TOOLS) == set()


@pytest.mark.parametrize(
    "part", ["gradbook.nn", "gradbook.optim", "gradbook.plain", "gradbook.hf", "gradbook.parallel"]
)
def test_the_library_uses_no_tool(part):
    assert within(imports(part), [*TOOLS, "gradbook.measure"]) == set()


def test_the_reference_has_no_cuda_code():
    assert not [source for source in sources("gradbook_reference") if "cuda" in source]


def test_importing_gradbook_and_running_the_reference_needs_torch_alone():
    script = (
        "import sys, torch; before = set(sys.modules); import gradbook as gb;"
        "x = torch.ones(1, 2, requires_grad=True);"
        "gb.linear_cross_entropy(x, x, torch.tensor([0])).backward();"
        "print(sorted({'triton', 'transformers', 'matplotlib', 'rich'} & (set(sys.modules) - before)))"
    )
    paths = f"import sys; sys.path[:0] = {[str(ROOT / 'kernels'), str(ROOT / 'reference')]};"
    assert subprocess.check_output([sys.executable, "-c", paths + script], text=True).strip() == "[]"
