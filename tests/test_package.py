"""How the modules depend on each other and on the extras."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import ineq

# A module may import from its own entry and from those before it.
ORDER = """
    errors compatibility torch_private cleanup pytree options autograd_nodes graph layout linalg
    op_rules analysis capture validation report execution mlp reference api
    plot testing optim landscape batchnorm cli __main__
""".split()  # noqa: SIM905
PACKAGE = Path(ineq.__file__).parent
OWN_RECEIVERS = "self", "cls", "super()", "driver"


def iter_imported_subpackages(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()  # Never executed.
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                package, part, *_ = f"{node.module}.{alias.name}".split(".")
                if package == "ineq" and part in ORDER:
                    yield part


def test_imports_follow_the_layer_order():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        level = ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert not [
            part for part in iter_imported_subpackages(path) if ORDER.index(part) > level
        ], path


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("matplotlib hypothesis typer rich safetensors sympy".split()))
import ineq
assert "torch" not in sys.modules
import torch
assert ineq.check(ineq.MLP([3, 4, 2]), torch.randn(5, 3)).holds
for part in "plot", "proofs", "testing":
    try:
        getattr(ineq, part)
    except ImportError as error:
        print(error)
"""


def test_core_imports_without_extras():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "ineq.plot needs the 'plot' extra" in result.stdout
    assert "ineq.proofs needs the 'proofs' extra" in result.stdout
    assert "ineq.testing needs the 'testing' extra" in result.stdout


# With -S, no .pth file of the test environment runs, so its own install of ineq is not importable.
RUN_INSTALLED = """
import site, sys
site.addsitedir(sys.argv[1])
sys.path.append(sys.argv[2])
from importlib.util import find_spec
from ineq.__main__ import main
assert main(["prove", "--widths", "2,1"]) == 0
assert "torch" not in sys.modules and "proofs" not in sys.modules and not find_spec("proofs")
print(find_spec("ineq.proofs.chapters").origin)
"""


@pytest.mark.parametrize(
    "hook", ["build_wheel", pytest.param("build_editable", marks=pytest.mark.exhaustive)]
)
def test_proofs_are_installed_as_a_subpackage(hook, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in "ineq", "proofs":
        shutil.copytree(PACKAGE.parent / name, source / name)
    for name in "pyproject.toml", "README.md":
        shutil.copy(PACKAGE.parent / name, source)
    build = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    (wheel_path,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(site)

    command = [sys.executable, "-IS", "-c", RUN_INSTALLED, site, sysconfig.get_path("purelib")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Proved" in result.stdout
    if hook == "build_editable":
        assert str(source / "proofs" / "chapters") in result.stdout
    else:
        assert str(site / "ineq" / "proofs" / "chapters") in result.stdout
        for directory, installed in ("ineq", "ineq"), ("proofs", "ineq/proofs"):
            for path in (source / directory).rglob("*.py"):
                assert (site / installed / path.relative_to(source / directory)).exists(), path
        assert (site / "ineq" / "py.typed").exists()


def test_private_torch_apis_are_confined_to_two_modules():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    del trees[PACKAGE / "torch_private.py"], trees[PACKAGE / "autograd_nodes.py"]
    for path, tree in trees.items():
        for node in ast.walk(tree):
            is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) in OWN_RECEIVERS
            if isinstance(node, ast.Attribute) and not is_own:
                assert not re.match(r"_(?!_|replace$|asdict$)", node.attr), (path, node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                assert not re.search(r"[ .]_", ast.unparse(node)), path
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not re.search(r"\wBackward\d|_saved_|AccumulateGrad", node.value), path


def test_changelog_starts_with_current_version():
    changelog = (Path(ineq.__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (\S+)", changelog, re.MULTILINE)[0] == ineq.__version__
