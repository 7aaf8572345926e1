"""The package as a whole: its floors, its lazy imports, its public names, and the examples in its manual."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchlinear as tl

ROOT = Path(__file__).parents[1]
FLOORS = {
    "compiler": -1,
    "forks": -1,
    "kernels": 0,
    "text": 0,
    "store": 1,
    "runtime": 2,
    "inference": 1,
    "models": 2,
    "training": 3,
    "networks": 3,
    "pipeline": 4,
}
TOP = 5
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports():
    """Each module of the package, with the modules that it imports anywhere in its text."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "torchlinear").rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else node.module for name in names}
    return graph


def test_a_module_imports_only_from_lower_floors_or_its_own_folder_with_no_cycle():
    graph = imports()
    graph["torchlinear"] = set()
    for module, targets in graph.items():
        folder = [*module.split("."), ""][1]
        for target in targets:
            package, other = [*target.split("."), ""][:2]
            assert not (folder in ("text", "store", "runtime") and package == "torch"), f"{module} imports torch"
            if package == "torchlinear" and other not in (folder, ""):  # the root loads nothing, and has the version
                assert FLOORS.get(other, TOP) < FLOORS.get(folder, TOP + 1), f"{module} imports {target}"
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("program", "unloaded"),
    [
        ("import torchlinear", "torch numpy"),
        ("import torchlinear as tl; tl.CRF(3); tl.Trainer()", "numba triton sklearn transformers tensorboard"),
    ],
)
def test_heavy_libraries_load_on_first_use(program, unloaded):
    check = f"{program}; import sys; print(*[name for name in {unloaded.split()} if name in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.split() == []
    )


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("estimators", "sklearn.base", "sklearn"),
        ("compat.sklearn_crfsuite", "sklearn", "sklearn"),
        ("huggingface", "transformers", "huggingface"),
        ("networks.pretrained", "transformers", "huggingface"),
    ],
)
def test_a_missing_optional_library_names_its_extra(monkeypatch, module, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, f"torchlinear.{module}", raising=False)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        importlib.import_module(f"torchlinear.{module}")


@pytest.mark.parametrize("name", tl.__all__)
def test_every_public_name_has_a_docstring(name):
    value = getattr(tl, name)
    assert value.__doc__
    if inspect.isclass(value):
        members = [key for key, member in vars(value).items() if inspect.isfunction(member) and key[0] != "_"]
        assert [key for key in members if not inspect.getdoc(getattr(value, key))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.heavy
def test_the_manual_links_to_what_exists_and_its_examples_run(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "manual"}
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        line = text.count("\n", 0, block.start(1))
        exec(compile("\n" * line + block[1], str(page), "exec"), namespace)
