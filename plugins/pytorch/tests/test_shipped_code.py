"""The code that runs where Oarlock is not installed, and Python may be as old as 3.6."""

import ast
import sys

import pytest

from oarlock_pytorch import _ranks, _startup


def evaluated_annotations(node):
    """Those of a function's own variables never are."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            for inner in ast.walk(child):
                if isinstance(inner, ast.arg | ast.FunctionDef):
                    yield inner.annotation if isinstance(inner, ast.arg) else inner.returns
        elif isinstance(child, ast.AnnAssign):
            yield child.annotation
        else:
            yield from evaluated_annotations(child)


def start_up_code():
    """With the parts that it holds as text, to compile only when they are needed."""
    source = _startup.source()
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    deferred = [call.args[0].value for call in calls if getattr(call.func, "id", "") == "defer"]
    assert deferred
    return "\n".join([source, *deferred])


@pytest.mark.parametrize("source", [start_up_code, _ranks.source])
def test_it_is_for_python_3_6_and_its_standard_library(source):
    tree = ast.parse(source(), feature_version=(3, 6))
    assert {type(node) for node in evaluated_annotations(tree) if node} == {ast.Name, ast.Constant}
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
    assert {alias.name for node in imports for alias in node.names} <= sys.stdlib_module_names
