"""A Triton function as a Python one, where Python's meaning is not that of Triton's compiler.

It gets a namespace of its own, so that nothing is written to the user's module.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import triton.language as tl

from . import language


def _assigned(value: Any) -> Any:
    return tuple(map(_assigned, value)) if type(value) is tuple else language.as_tensor(value)


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _and(left: Any, right: Callable[[], Any]) -> Any:
    if isinstance(left, tl.tensor):
        return left.logical_and(right())
    return left and right()


def _or(left: Any, right: Callable[[], Any]) -> Any:
    if isinstance(left, tl.tensor):
        return left.logical_or(right())
    return left or right()


def _not(value: Any) -> Any:
    return value == 0 if _is_block(value) else not value


def _extreme(of_numbers: Any, name: str, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return of_numbers(*values)
    return functools.reduce(functools.partial(getattr(tl, name), **options), values)


_HELPERS = {f"_strideguard{f.__name__}": f for f in (_assigned, _and, _or, _not)}
_BUILTINS = {
    "range": language.loop,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
}


def _call(helper: Callable[..., Any], *args: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(f"_strideguard{helper.__name__}", ast.Load()), list(args), [])
    return ast.copy_location(call, args[0])


class _AsCompiled(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        value = self.visit(node.value)
        unpacks = isinstance(node.targets[0], ast.Tuple) and isinstance(value, ast.Tuple)
        if isinstance(value, ast.Tuple) and not unpacks:  # such as a shape
            node.value = value
        else:
            node.value = _call(_assigned, value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        result, *others = map(self.visit, node.values)
        for other in others:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), other)
            result = _call(_and if isinstance(node.op, ast.And) else _or, result, later)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(_not, node.operand) if isinstance(node.op, ast.Not) else node


@functools.cache
def as_python(fn: Any) -> Callable[..., Any]:
    source, first = inspect.getsourcelines(fn)
    tree: Any = ast.parse(textwrap.dedent("".join(source)))
    definition = tree.body[0]
    definition.decorator_list, definition.args.defaults = [], []
    ast.increment_lineno(ast.fix_missing_locations(_AsCompiled().visit(tree)), first - 1)
    named = {**fn.__globals__, **inspect.getclosurevars(fn).nonlocals}
    scope = {**_BUILTINS, **{name: language.stand_in(v) for name, v in named.items()}, **_HELPERS}
    flags = __future__.annotations.compiler_flag
    defined: dict[str, Any] = {}
    exec(compile(tree, fn.__code__.co_filename, "exec", flags), scope, defined)
    defined[definition.name].__defaults__ = fn.__defaults__
    return defined[definition.name]
