"""Compiles some lines from the middle of the script as a function that can be run again and again."""

import ast
import copy
import itertools
from collections.abc import Collection, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from trainkit.attach.script import source
from trainkit.attach.script.frames import Spot, Variable
from trainkit.data.batches import clone

ARGUMENTS, KEYWORDS = ".arguments", ".keywords"  # variables that no script can have


class Body:
    """The statements from a spot up to the last of the lines `ends`, or with none to the end of their loop.

    They keep their file and lines, so findings name the script's own. With `fixed_call`, the call that the spot is at
    takes ARGUMENTS and KEYWORDS, and what it took before is not computed.
    """

    def __init__(self, spot: Spot, ends: Collection[int], fixed_call: bool = False) -> None:
        self._globals, self._cells = spot.globals, dict[str, CellType]()
        last = max(ends, default=None)
        loops = source.loops_at(spot.code, spot.line)
        around = [
            loop for loop in loops if spot.line not in source.header_of(loop) and source.holds(loop, last or spot.line)
        ]
        block = copy.deepcopy(around[-1].body if around else source.statements_of(spot.code))
        self.statements = _between(block, spot.line, last or max((each.lineno for each in block), default=0), ends)
        self.inputs = read_first(self.statements)
        if fixed_call and (call := call_at(self.statements, spot)):
            call.args = [ast.Starred(ast.Name(ARGUMENTS, ast.Load()), ast.Load())]
            call.keywords = [ast.keyword(None, ast.Name(KEYWORDS, ast.Load()))]
        names = [node for node in source.nodes_in(self.statements) if isinstance(node, ast.Name)]
        is_top = spot.code.co_name == "<module>"
        inner = (
            node for node in source.nodes_in(self.statements) if isinstance(node, ast.comprehension | ast.FunctionDef)
        )
        nested = set(source.nodes_in(list(inner)))  # their variables are their own
        self.assigned = {name.id for name in names if not isinstance(name.ctx, ast.Load) and name not in nested}
        self.assigned &= (
            self.assigned if is_top else {*spot.code.co_varnames, *spot.code.co_cellvars, *spot.code.co_freevars}
        )
        once = _Flattened().visit(_once(self.statements or [ast.Pass()]))
        self.function = FunctionType(_compiled(once, spot), spot.globals) if is_top else self._closure(once, spot)

    def set(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def restore(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if variable.namespace is None:
                self.set(variable.name, clone(variable.value) if variable.is_blank else variable.value)
            else:
                variable.namespace[variable.name] = variable.value

    def _closure(self, statement: ast.stmt, spot: Spot) -> FunctionType:
        """Every local variable becomes a cell, which can be set from outside, and which the sandbox can see."""
        code = spot.code
        names = list(dict.fromkeys([*code.co_varnames, *code.co_cellvars, *code.co_freevars, ARGUMENTS, KEYWORDS]))
        self._cells = {name: CellType() for name in names} | _shared_cells(spot)
        names = [name for name in names if name != "__class__"]
        declared = (node.names for node in source.nodes_in(source.statements_of(code)) if isinstance(node, ast.Global))
        shared = [name for name in itertools.chain.from_iterable(declared) if name not in names]
        inner = _function(code.co_name, [], [ast.Nonlocal(names), *([ast.Global(shared)] if shared else []), statement])
        outer: ast.stmt = _function("outer", names, [inner])
        if (owner := _class_of(code)) is not None:  # so that a private name is spelled as it is there
            wrapper: Any = ast.parse(f"class {owner}: pass").body[0]
            wrapper.body, outer = [outer], wrapper
        compiled = _compiled(outer, spot)
        for _ in range(3 if owner else 2):
            compiled = next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))
        cells = tuple(self._cells.get(name) or CellType() for name in compiled.co_freevars)
        return FunctionType(compiled, spot.globals, closure=cells)


def call_at(statements: list[ast.stmt], spot: Spot) -> ast.Call | None:
    calls = (node for node in source.nodes_in(statements) if isinstance(node, ast.Call))
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == spot.position[2:]), None)


def read_first(statements: list[ast.stmt]) -> set[str]:
    """The variables that are read no later than the line that first assigns them."""
    nodes = list(source.nodes_in(statements))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    stores = {
        name.id: name.lineno for name in sorted(names, key=lambda name: -name.lineno) if isinstance(name.ctx, ast.Store)
    }
    reads = [name for name in names if isinstance(name.ctx, ast.Load)]
    reads += [node.target for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)]
    return {name.id for name in reads if name.lineno <= stores.get(name.id, name.lineno)}


def _between(block: list[ast.stmt], first: int, last: int, ends: Collection[int]) -> list[ast.stmt]:
    kept = [each for each in block if (each.end_lineno or each.lineno) >= first and each.lineno <= last]
    return [part for each in kept for part in _entered(each, first, last, ends)]


def _entered(statement: ast.stmt, first: int, last: int, ends: Collection[int]) -> list[ast.stmt]:
    """What is left of a statement to a script that has already reached the line `first`."""
    blocks = source.blocks_of(statement)
    block = next((block for block in blocks if any(source.holds(each, first) for each in block)), None)
    if block is None or first in source.header_of(statement) or first == statement.lineno:
        return [statement]
    if isinstance(statement, source.LOOPS):  # one with no backward in it goes over a sequence, and is part of the step
        is_training = any(source.holds(statement, line) for line in ends)
        return [_once(_between(block, first, last, ends))] if is_training else [statement]
    if isinstance(statement, ast.With | ast.Try) and block is statement.body:
        statement.body = _between(block, first, last, ends) or [ast.Pass()]
        return [statement]
    return _between(block, first, last, ends)


def _once(statements: list[ast.stmt]) -> ast.stmt:
    """A loop, so that `continue` and `break` have something to leave."""
    loop = ast.For(ast.Name(".once", ast.Store()), ast.Constant((0,)), statements, [], None)  # type: ignore[arg-type]
    return ast.copy_location(loop, statements[0])


def _function(name: str, arguments: list[str], body: list[ast.stmt]) -> ast.stmt:
    function: Any = ast.parse("def function(): pass").body[0]
    function.name, function.body, function.args.args = name, body, [ast.arg(each) for each in arguments]
    return function


def _compiled(statement: ast.stmt, spot: Spot) -> CodeType:
    module = ast.fix_missing_locations(ast.Module([statement], []))
    return compile(module, spot.code.co_filename, "exec", dont_inherit=True)


def _class_of(code: CodeType) -> str | None:
    parts = code.co_qualname.split(".")
    classes = [name for name, following in itertools.pairwise(parts) if "<locals>" not in (name, following)]
    return classes[-1] if classes else None


def _shared_cells(spot: Spot) -> dict[str, CellType]:
    """Those through which the function's own inner functions read its variables."""

    def cells(function: Any) -> Iterator[tuple[str, CellType]]:
        if type(function) is FunctionType and any(function.__code__ is each for each in spot.code.co_consts):
            yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)

    return {name: cell for value in spot.locals.values() for name, cell in cells(value)}


class _Flattened(ast.NodeTransformer):
    """Takes out what only made sense in the function that the statements come from."""

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return ast.copy_location(ast.Constant(None), node)

    def visit_Global(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.simple = 0  # a variable that is declared elsewhere may not be annotated
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Nonlocal = visit_Global
    visit_Lambda = visit_ClassDef = visit_FunctionDef
