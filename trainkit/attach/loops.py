"""What the source of a loop says of its length."""

import ast
import re

_COUNTS_STEPS = re.compile(r"step|iter|batch|update|token|\b(i|it|idx)\b", re.I)


def range_in(loop: ast.For) -> ast.Call | None:
    calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    return next((call for call in calls if ast.unparse(call.func).rpartition(".")[2] in ("range", "trange")), None)


def counts_epochs(loop: ast.For) -> bool:
    """Neither `range(steps_per_epoch)` nor `range(epochs * steps)` does."""
    is_named = re.fullmatch(r"\w*epoch\w*|ep?", ast.unparse(loop.target), re.I)
    return bool(is_named or re.search(r"range\([^*]*epochs[^*]*\)", ast.unparse(loop.iter), re.I))


def has_limit(loop: ast.stmt) -> bool:
    """Whether a count of steps may end it early, as in `if step >= max_steps: break`."""
    return bool(limits_of(loop))


def limits_of(loop: ast.stmt) -> list[ast.Compare]:
    tests = (node.test for node in ast.walk(loop) if isinstance(node, ast.If) and any(map(_leaves, node.body)))
    comparisons = (part for test in tests for part in ast.walk(test) if isinstance(part, ast.Compare))
    return [comparison for comparison in comparisons if _COUNTS_STEPS.search(ast.unparse(comparison))]


def _leaves(statement: ast.stmt) -> bool:
    exits = isinstance(statement, ast.Expr) and re.match(r"(sys\.)?(exit|quit)\(", ast.unparse(statement))
    return bool(exits) or isinstance(statement, ast.Break | ast.Return | ast.Raise)
