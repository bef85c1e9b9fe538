"""Unpickling runs code, so the source has no way to do it."""

import ast
from functools import cache
from pathlib import Path

import headrace

PICKLERS = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve"}
PICKLING_CALLS = ("gather_object", "_object_list")  # how the names of torch.distributed's end


@cache
def source():
    paths = Path(headrace.__file__).parent.rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]


def nodes(kind):
    return [node for node in source() if isinstance(node, kind)]


def test_nothing_that_unpickles_is_imported():
    modules = {alias.name for node in nodes(ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes(ast.ImportFrom) if node.module}
    packages = {module.partition(".")[0] for module in modules}
    assert "torch" in packages and not packages & PICKLERS


def test_no_call_unpickles_anything_but_tensors():
    calls = [(ast.unparse(node.func), node) for node in nodes(ast.Call) if isinstance(node.func, ast.Attribute)]
    assert not [name for name, _ in calls if name.endswith(PICKLING_CALLS)]
    loads = [ast.unparse(node) for name, node in calls if name == "torch.load"]
    assert loads and all("weights_only=True" in load for load in loads)
    assert not any(node.arg == "allow_pickle" for node in nodes(ast.keyword))
