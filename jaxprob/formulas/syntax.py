"""The text of a formula, parsed into terms. Nothing is evaluated."""

import ast
import functools
import itertools
import re
from typing import Any, NamedTuple

import formulaic
import pandas
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from jaxprob.errors import InputError

Term = tuple[str, ...]  # the Python code of each variable in a product; none for the intercept

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_QUOTING = "Put a name that has spaces or signs in backticks: `body mass`."


class Parsed(NamedTuple):
    has_tilde: bool
    outcome: str | None
    terms: tuple[Term, ...]
    offsets: tuple[str, ...]
    names: tuple[str, ...]  # the columns that are named outside any call, even to be subtracted

    @property
    def codes(self) -> list[str]:
        return [*filter(None, [self.outcome]), *itertools.chain(*self.terms), *self.offsets]


@functools.lru_cache(256)
def parse(text: str, columns: tuple[str, ...] = ()) -> Parsed:
    """`columns` are those that a dot stands for."""
    try:
        tokens = [(token.token, token.kind and token.kind.value) for token in tokenize(text)]
        operators = "".join(token for token, kind in tokens if kind == "operator")
        if "|" in operators:
            raise InputError(
                f"The formula {text!r} has a `|`. Groups and further parts are entries of a hand-written model: "
                'formulas={"X": "~ x", "group": "factor(subject)"}.'
            )
        for (before, kind), (token, after) in itertools.pairwise(tokens):
            if kind in ("name", "python") and after == "operator" and token.startswith(("^", "**")):
                raise InputError(f"In the formula {text!r}, a power crosses terms. For a square, write I({before}**2).")
        formula = formulaic.Formula(text, _context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        raise InputError(f"Cannot read the formula {text!r}: {str(error).splitlines()[0]} {_QUOTING}") from None
    if not tokens or tokens[-1][0] == "~":
        raise InputError(f"The formula {text!r} has no terms. For an intercept alone, write `~ 1`.")
    left, right = (
        [_term(term, text) for term in side] for side in (getattr(formula, "lhs", ()), getattr(formula, "rhs", formula))
    )
    if left and list(map(len, left)) != [1]:
        raise InputError(f"The formula {text!r} must have one outcome left of the `~`. For a sum, write I(a + b).")
    offsets = [term for term in right if any(is_call(code, "offset") for code in term)]
    if any(len(term) > 1 for term in offsets):
        raise InputError(f"The formula {text!r} has an offset in an interaction.")
    return Parsed(
        "~" in operators,
        left[0][0] if left else None,
        tuple(term for term in right if term not in offsets),
        tuple(term[0] for term in offsets),
        tuple(token for token, kind in tokens if kind == "name" and token != "."),
    )


def _term(term: Any, text: str) -> Term:
    if str(term) == "1" and term.factors[0].eval_method.value == "literal":
        return ()
    if any(factor.eval_method.value == "literal" for factor in term.factors):
        raise InputError(f"The formula {text!r} has a constant in the term {term}. Write arithmetic inside I(...).")
    return tuple(f"`{f.expr}`" if f.eval_method.value == "lookup" else f.expr for f in term.factors)


def label(code: str) -> str:
    """What a variable is called in the names of columns."""
    return code[1:-1] if is_lookup(code) else code


def is_lookup(code: str) -> bool:
    return re.fullmatch("`[^`]*`", code) is not None


def is_call(code: str, *functions: str) -> bool:
    node = to_tree(code)
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in functions


def to_tree(code: str) -> ast.expr:
    """A variable's syntax tree, in which a name in backticks is a call of `Q`."""
    try:
        return ast.parse(_QUOTED.sub(lambda match: match[1] or f" Q({match[2]!r}) ", code).strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise InputError(f"Cannot read {code!r} in a formula. {_QUOTING}") from None


@functools.lru_cache(256)
def reduce_rank(terms: tuple[Term, ...], spanning: frozenset[str]) -> list[tuple[tuple[str, bool], ...]]:
    """Products of (variable, whether it loses a column), such that no product repeats what earlier ones span.

    `spanning` are the variables whose columns sum to 1. formulaic decides, on two rows that stand for the data.
    """
    if not spanning:
        return [tuple((code, False) for code in term) for term in terms]
    names = {code: f"v{i}" for i, code in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    codes = {name: code for code, name in names.items()}
    frame = pandas.DataFrame(
        {name: pandas.Categorical([0, 1]) if code in spanning else [0.0, 1.0] for code, name in names.items()}
    )
    text = " + ".join(["0", *(":".join(names[code] for code in term) or "1" for term in terms)])
    structure = formulaic.model_matrix(text, frame, context={}, output="numpy").model_spec.structure
    return [
        tuple((codes[part.factor.expr], part.reduced) for part in product.factors)
        for term in structure
        for product in term.scoped_terms
    ]
