"""The Python inside a formula, such as `log(x)` or `C(g, Sum)`: what it reads, what it may call, and its value."""

import ast
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxprob.formulas.syntax import to_tree


class Marked(NamedTuple):
    """What `C(x)` and `factor(x)` return."""

    values: Any
    contrasts: Any = None
    levels: Any = None


def _identity(values: Any) -> Any:
    return values


_FROM_FORMULAIC = "bs cc cr cs center scale standardize poly contr Treatment Sum Helmert Diff Poly"
FUNCTIONS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in _FROM_FORMULAIC.split()},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")},
    "C": Marked,
    "factor": Marked,
    "I": _identity,
    "offset": _identity,
    "np": np,
    "int": int,
    "float": float,
    "str": str,
    "bool": bool,
}

# What a formula from a file may use besides. None of it reaches a file, an import or an object's internals.
_NUMPY = {name for name, value in vars(np).items() if isinstance(value, np.ufunc)} | set(
    "where clip round digitize nan_to_num mean median std min max percentile quantile pi e inf".split()  # noqa: SIM905
)
_ATTRIBUTES = frozenset(
    """abs astype between clip fillna isin isna isnull notna notnull round mean median std min max quantile
    str lower upper strip startswith endswith dt year quarter month day dayofweek hour
    treatment sum helmert poly diff SAS custom""".split()  # noqa: SIM905
)
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
    *(ast.Call, ast.Constant, ast.List, ast.Tuple, ast.Dict),
)
_FOR_MISSING = frozenset({"fillna", "isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"})


class Expression:
    """A variable's code, compiled. `available` are the names of the columns, which hide any other names."""

    def __init__(self, code: str, available: Collection[str]) -> None:
        self.columns: list[str] = []
        self._available = available
        tree = self._bind_columns(to_tree(code))
        nodes = list(ast.walk(tree))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self._places = {f"<{i}>" for i in range(len(self.columns))}
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)} - self._places - FUNCTIONS.keys()
        self.is_plain = all(map(_is_allowed, nodes))  # given that `names` are no more than numbers and text
        self.reads_missing = not attributes.isdisjoint(_FOR_MISSING)
        self.reads_text = not attributes.isdisjoint({"str", "astype"}) or any(
            isinstance(part, ast.Constant) and isinstance(part.value, str)
            for node in nodes
            if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
            for part in ast.walk(node)
        )
        for number, node in enumerate(nodes):
            if isinstance(node, ast.Call):
                node.args[:0], node.func = [ast.Constant(number), node.func], ast.Name("<call>", ast.Load())
        self._compiled = compile(ast.fix_missing_locations(ast.Expression(tree)), "<formula>", "eval")

    def evaluate(self, columns: list[Any], context: Mapping[str, Any], state: dict[int, Any]) -> Any:
        """`state` has what each call learnt from the first rows it saw: a transform's knots, or `x.mean()`."""

        def call(number: int, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
            if getattr(function, "__is_stateful_transform__", False):
                return function(*arguments, **options, _state=state.setdefault(number, {}))
            result = state[number] if number in state else function(*arguments, **options)
            if np.isscalar(result):
                state[number] = result
            return result

        scope = {**context, **FUNCTIONS, **{f"<{i}>": column for i, column in enumerate(columns)}, "<call>": call}
        with np.errstate(all="ignore"):
            return eval(self._compiled, scope | {"__builtins__": {}})

    def _bind_columns(self, node: Any, is_function: bool = False) -> Any:
        """Put a numbered name, which no code can spell, in place of each column."""
        name = None
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(quoted))]):
                name = quoted
            case ast.Name() | ast.Attribute() if not is_function and ast.unparse(node) in self._available:
                name = ast.unparse(node)
            case ast.Attribute(value=ast.Name(id="np" | "contr")):
                return node
        if name is not None:
            self.columns += [name] * (name not in self.columns)
            return ast.Name(f"<{self.columns.index(name)}>", ast.Load())
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                setattr(node, field, self._bind_columns(value, field == "func"))
            elif isinstance(value, list):
                value[:] = [self._bind_columns(item) if isinstance(item, ast.AST) else item for item in value]
        return node


@functools.lru_cache(1024)
def compiled(code: str, columns: tuple[str, ...]) -> Expression:
    return Expression(code, columns)


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(value=ast.Name(id="np")):
            return node.attr in _NUMPY
        case ast.Attribute():
            return node.attr in _ATTRIBUTES
        case ast.keyword():
            return node.arg is not None and not node.arg.startswith("_")
    return isinstance(node, (ast.Name, *_SYNTAX))
