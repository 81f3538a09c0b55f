"""The package's folders are layers, and imports point down only. docs/development.md lists the layers in this order."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import torchrl_devicekit

PACKAGE = Path(torchrl_devicekit.__file__).parent
#: Top first. Names that share a layer may import each other.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["check"],
    ["testing"],
    ["checkpoint"],
    ["training"],
    ["collect"],
    ["factory"],
    ["env"],
    ["stock"],
    ["state"],
    ["engine"],
    ["wrappers"],
    ["libs"],
    ["transforms", "specs"],
    ["processes"],
    ["state.simulators"],
    ["state.values"],
    ["core"],
    ["compat"],
    ["errors", "__version__"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def list_imports(source, package):
    """The dotted names that ``source`` imports, with their lines. Imports in functions and for types count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.lineno) for alias in node.names)


def find_depth(parts):
    """The layer of a module, from the parts of its name below the package. A subfolder may have a layer of its own."""
    return DEPTH.get(".".join(parts[:2]), DEPTH.get(".".join(parts[:1]), -1))


def find_upward_imports(path, source):
    """The lines at which the module at ``path`` imports from a higher layer. The root's names are above all layers."""
    own_depth = find_depth(path.with_suffix("").parts)
    return [
        f"{path}:{line} imports {name}"
        for name, line in list_imports(source, ".".join([PACKAGE.name, *path.parent.parts]))
        if name.split(".")[0] == PACKAGE.name and find_depth(name.split(".")[1:]) < own_depth
    ]


def test_imports_point_down_the_layers():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    assert {path.parts[0].removesuffix(".py") for path in paths} <= set(DEPTH), "Give each new folder a layer."
    assert [line for path in paths for line in find_upward_imports(path, (PACKAGE / path).read_text("utf-8"))] == []


def require_no_circle(sources):
    """Raise if some of these modules, which are given by their paths, import each other, however indirectly."""
    names = {path: ".".join([PACKAGE.name, *path.with_suffix("").parts]).removesuffix(".__init__") for path in sources}
    modules, graph = set(names.values()), {}
    for path, source in sources.items():
        imported = (name for name, _ in list_imports(source, ".".join([PACKAGE.name, *path.parent.parts])))
        graph[names[path]] = {name if name in modules else name.rpartition(".")[0] for name in imported}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    require_no_circle({path.relative_to(PACKAGE): path.read_text("utf-8") for path in paths})


def test_a_circle_is_found_through_a_folder_and_an_import_for_types():
    sources = {
        Path("env/__init__.py"): "from torchrl_devicekit.env.first import First",
        Path("env/first.py"): "from torchrl_devicekit.env import second",
        Path("env/second.py"): "import torch",
    }
    require_no_circle(sources)
    with pytest.raises(graphlib.CycleError):
        require_no_circle(sources | {Path("env/second.py"): "if TYPE_CHECKING: from . import First"})


def test_each_form_of_an_upward_import_is_found():
    upward = [
        "import torchrl_devicekit",
        "import torchrl_devicekit.env.sampling",
        "from torchrl_devicekit import make_env",
        "from torchrl_devicekit import collect",
        "from ..env import DeviceEnv",
        "def late(): from torchrl_devicekit.env import DeviceEnv",
    ]
    allowed = ["import torch", "from . import loop", "from torchrl_devicekit.core import devices"]
    assert [line for line in upward + allowed if find_upward_imports(Path("engine/stages.py"), line)] == upward
