"""Import layering: a package may import only from itself and from earlier entries of LAYERS."""

import ast
from pathlib import Path

import pytest

import reidmix

PACKAGE_ROOT = Path(reidmix.__file__).parent
LAYERS = [
    "errors text",
    "locks",
    "files progress settings distributed",
    "outputs",
    "runtime reports",
    "media",
    "matching",
    "storage",
    "data",
    "models",
    "detection",
    "training tracking",
    "methods",
    "evaluation gallery deploy",
    "jobs",
    "protocols server",
    "cli",
    "__main__",
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names.split()}


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("reidmix."))


@pytest.mark.parametrize(
    "package",
    sorted({path.relative_to(PACKAGE_ROOT).parts[0] for path in PACKAGE_ROOT.rglob("*.py")} - {"__init__.py"}),
)
def test_package_imports_only_lower_layers(package):
    name = package.removesuffix(".py")
    for path in [PACKAGE_ROOT / package] if package.endswith(".py") else (PACKAGE_ROOT / package).rglob("*.py"):
        dependencies = set(list_imported_packages(path)) - {name, "__version__"}
        assert [dependency for dependency in dependencies if LAYER_INDEX[dependency] >= LAYER_INDEX[name]] == [], path
