"""Every small change to the plan and the switch that should make some test fail."""

import ast
import copy
from dataclasses import dataclass
from pathlib import Path

SUITES = [f"tests/safety/{name}" for name in ("switch", "serve", "remote", "actions/fence", "actions/hooks")]
SUITES += ["tests/safety/actions/venues/test_halt.py"]

_OPPOSITES = [
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.And, ast.Or),
]
_SWAPS = {one: other for pair in _OPPOSITES for one, other in (pair, pair[::-1])}
_NAMES = {"any": "all", "all": "any", "min": "max", "max": "min"}


@dataclass(frozen=True)
class Mutant:
    path: str
    line: int
    position: int
    before: str
    after: str

    def __str__(self):
        return f"{self.path}:{self.line}: {self.before[:90]}  ->  {self.after[:90]}"

    def apply(self, source):
        tree = ast.parse(source)
        node = _in_functions(tree)[self.position]
        changed = _change(node)
        node.__class__, node.__dict__ = type(changed), vars(changed)
        return ast.unparse(tree)


def sources():
    return ["killswitch/plan.py", *sorted(map(str, Path("killswitch/switch").glob("*.py")))]


def mutants(path, source):
    for position, node in enumerate(_in_functions(ast.parse(source))):
        if changed := _change(node):
            yield Mutant(path, node.lineno, position, ast.unparse(node), ast.unparse(changed))


def _in_functions(tree):
    functions = [one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)]
    return list(dict.fromkeys(node for one in functions for line in one.body for node in ast.walk(line)))


def _change(node):
    changed = copy.copy(node)
    match node:
        case ast.Compare(ops=[operator, *rest]):
            changed.ops = [_SWAPS[type(operator)](), *rest]
        case ast.BoolOp(op=operator):
            changed.op = _SWAPS[type(operator)]()
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return copy.copy(operand)
        case ast.Constant(value=bool(value)):
            changed.value = not value
        case ast.Name(id=name) if name in _NAMES:
            changed.id = _NAMES[name]
        case ast.Expr(value=ast.Call() | ast.Await()):
            return ast.Pass()
        case _:
            return None
    return changed
