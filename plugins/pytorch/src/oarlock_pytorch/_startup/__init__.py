"""The code that each Python process of a replica runs as it starts.

Oarlock need not be installed where a job runs, so this package's modules travel as one text.
They share its namespace, import only the standard library, and must run on Python 3.6 once
their annotations are removed.
"""

import ast
import functools
from importlib import resources

_MODULES = ("hooks", "meetings", "lightning", "accelerate", "torchrun")


def source(**settings: object) -> str:
    """`settings` are the attributes of `hooks.Settings`."""
    return f"SETTINGS = {settings!r}\n{_code()}\n"


@functools.cache
def _code() -> str:
    texts = (resources.files(__name__).joinpath(f"{m}.py").read_text("utf-8") for m in _MODULES)
    return "\n".join(ast.unparse(_RunTimeOnly().visit(ast.parse(text))) for text in texts)


class _RunTimeOnly(ast.NodeTransformer):
    """Removes docstrings, annotations, and the imports that serve only them or join the modules."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        module = node.module or ""
        return None if module.startswith((__name__, "typing", "collections.abc")) else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)
