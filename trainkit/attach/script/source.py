"""The source of a running function, and the statements that hold one of its lines."""

import ast
import itertools
import linecache
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType

LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@cache
def body_of(file: str, name: str, first_line: int) -> list[ast.stmt]:
    """Empty for a lambda or a comprehension, and where there is no source."""
    tree = _parse(file)
    if name == "<module>":
        return tree.body
    named = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name)
    return next((node.body for node in named if _first_line(node) == first_line), [])


def statements_of(code: CodeType) -> list[ast.stmt]:
    return body_of(code.co_filename, code.co_name, code.co_firstlineno)


def statements_at(code: CodeType, line: int) -> list[ast.stmt]:
    """Outermost first."""
    found, block = list[ast.stmt](), statements_of(code)
    while statement := next((each for each in block if holds(each, line)), None):
        found.append(statement)
        block = [inner for each in blocks_of(statement) for inner in each]
    return found


def loops_at(code: CodeType, line: int) -> list[ast.For | ast.While]:
    """Outermost first."""
    return [statement for statement in statements_at(code, line) if isinstance(statement, LOOPS)]


def holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def header_of(statement: ast.stmt) -> range:
    """Its lines, less those of the statements inside it."""
    inner = next(blocks_of(statement), None)
    return range(statement.lineno, inner[0].lineno if inner else (statement.end_lineno or statement.lineno) + 1)


def blocks_of(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if isinstance(statement, _SCOPES):
        return
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from filter(None, (getattr(part, name, None) for name in ("body", "orelse", "finalbody")))


def nodes_in(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return itertools.chain.from_iterable(map(ast.walk, statements))


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


@cache
def _parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it began to run
        return ast.Module([], [])
