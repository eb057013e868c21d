"""`jaxprob fit`: one built-in regression on one file."""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxprob import models, priors
from jaxprob.errors import FitWarning, InputError, suggest
from jaxprob.estimate import map_estimate, mle_estimate
from jaxprob.model import Model
from jaxprob.results.fit import Fit, normal_quantile

FAILED_FIT = 1
_MODELS = {
    name: getattr(models, name)
    for name in models.__all__
    if "formula" in inspect.signature(getattr(models, name)).parameters
}
_PRIORS = {name: getattr(priors, name) for name in ("Normal", "Laplace", "ElasticNet", "StudentT", "Jeffreys")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help="a CSV, TSV or Parquet file")
    parser.add_argument("--model", required=True, metavar="NAME", help=", ".join(_MODELS))
    parser.add_argument("--formula", required=True, help='such as "y ~ x + C(group)"')
    parser.add_argument("--json", action="store_true", help="print JSON in place of the summary")
    parser.add_argument("--save", metavar="FILE", type=Path, help="write the fit, for jp.load")
    parser.add_argument("--level", type=float, default=0.95, help="of the intervals (default: 0.95)")

    group = parser.add_argument_group("the model")
    group.add_argument("--prior", help=f'for the MAP: {", ".join(_PRIORS)}, as in "Normal(scale=2)"')
    group.add_argument("--lam", type=float, help="the penalty of ridge or lasso (default: 1)")
    group.add_argument("--standardize", action="store_true", help="put the prior on standardised coefficients")
    group.add_argument("--classes", nargs="+", metavar="LABEL", help="the outcome's labels; the last is positive")
    group.add_argument("--fixed", action="append", default=[], metavar="NAME=VALUE", help='hold a value: "w[x]=0"')

    group = parser.add_argument_group("the rows")
    group.add_argument("--weights", metavar="COLUMN", help="frequencies")
    group.add_argument("--sampling-weights", metavar="COLUMN", help="survey weights, with sandwich errors")
    group.add_argument("--cluster", metavar="COLUMN", help="ids, for clustered errors")
    group.add_argument("--cov", choices=["observed", "sandwich"], default="observed", help="the standard errors")
    group.add_argument("--missing", choices=["raise", "drop"], default="raise", help="at a row with a missing value")

    group = parser.add_argument_group("a text file (by default, as its header and numbers show)")
    group.add_argument("--separator", metavar="CHARACTER", help="between cells; \\t for a tab")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    group.add_argument("--skip-rows", type=int, metavar="COUNT", help="lines above the header")
    group.add_argument("--encoding", default="utf-8-sig", help="(default: UTF-8)")


def fit_file(arguments: argparse.Namespace) -> int:
    from jaxprob.interop.frames import Dialect, is_parquet, read_frame

    model = _build_model(arguments)
    normal_quantile(arguments.level)
    if (arguments.skip_rows or 0) < 0:
        raise InputError(f"--skip-rows must not be negative, but is {arguments.skip_rows}.")
    if (
        arguments.save
        and arguments.save.exists()
        and arguments.data.exists()
        and arguments.save.samefile(arguments.data)
    ):
        raise InputError("--save names the data file, which it would replace.")
    separator = "\t" if arguments.separator == "\\t" else arguments.separator
    dialect = Dialect(separator, arguments.decimal, arguments.skip_rows, arguments.encoding)
    weights = [name for name in (arguments.weights, arguments.sampling_weights) if name]
    frame = read_frame(arguments.data, arguments.formula, [arguments.cluster or ""], weights, dialect, _option)
    lines = None if is_parquet(arguments.data) else frame.index.to_numpy()

    options = {name: getattr(arguments, name) for name in ("weights", "sampling_weights", "cluster", "cov", "missing")}
    estimate = mle_estimate if model.log_prior is None else map_estimate
    try:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            fit = estimate(model, frame, fixed=dict(map(_read_fixed, arguments.fixed)), **options)
    except InputError as error:
        raise InputError(_in_own_terms(str(error), lines)) from None
    if arguments.save:
        fit.save(arguments.save)
    fit = fit if lines is None else dataclasses.replace(fit, dropped=lines[fit.dropped])
    if arguments.json:
        print(json.dumps(_describe(fit, arguments), indent=2, allow_nan=False))
    else:
        print(fit.summary(arguments.level))
    if fit.trouble():
        print("jaxprob:", fit.trouble(), file=sys.stderr)
    return 0 if fit.converged else FAILED_FIT


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _in_own_terms(message: str, lines: np.ndarray | None) -> str:
    """The library's message, with the file's line numbers and this command's options."""
    if lines is not None:
        message = re.sub(
            r"\bin row (\d+)", lambda match: f"in line {lines[min(int(match[1]), len(lines) - 1)]}", message
        )
    message = message.replace('missing="drop"', "--missing drop").replace("classes=", "--classes")
    return message.replace("data['y']", "The outcome" if message.startswith("data['y']") else "the outcome")


def _build_model(arguments: argparse.Namespace) -> Model:
    name = arguments.model
    if name not in _MODELS:
        close = f"Did you mean '{name}_regression'?" if f"{name}_regression" in _MODELS else suggest(name, _MODELS)
        raise InputError(f"--model {name!r} is not a regression that jaxprob has. {close}")
    given = {
        "prior": arguments.prior and _read_prior(arguments.prior),
        "lam": arguments.lam,
        "classes": arguments.classes and _read_labels(arguments.classes),
        "standardize": arguments.standardize or None,
    }
    options = {key: value for key, value in given.items() if value is not None}
    for key in options.keys() - inspect.signature(_MODELS[name]).parameters.keys():
        raise InputError(f"{name} takes no {_option(key)}.")
    model: Model = _MODELS[name](formula=arguments.formula, **options)
    if arguments.standardize and model.log_prior is None:
        raise InputError("--standardize changes what a prior applies to, so it needs --prior.")
    return model


def _read_prior(text: str) -> priors.Prior:
    """`Normal`, `Normal(2)` or `StudentT(df=4, scale=2.5)`."""
    name, bracket, rest = text.strip().partition("(")
    known = {key.lower(): prior for key, prior in _PRIORS.items()}
    if (prior := known.get(name.strip().lower().replace("_", ""))) is None:
        raise InputError(f'--prior {text!r} is not a prior such as "Normal(scale=2)". {suggest(name, _PRIORS)}')
    try:
        call: Any = ast.parse(f"prior({rest if bracket else ')'}", mode="eval").body
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        result: priors.Prior = prior(*map(ast.literal_eval, call.args), **named)
    except InputError:
        raise
    except (SyntaxError, ValueError, TypeError, AttributeError):
        form = ", ".join(f"{field.name}={field.default:g}" for field in dataclasses.fields(prior))
        raise InputError(f'Cannot read --prior {text!r}. Write it as "{prior.__name__}({form})".') from None
    return result


def _read_labels(labels: list[str]) -> list[Any]:
    return list(map(int, labels)) if all(re.fullmatch(r"[-+]?\d+", label) for label in labels) else labels


def _read_fixed(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise InputError(f'--fixed takes NAME=VALUE, such as "w[x]=0", not {text!r}.') from None


def _describe(fit: Fit, arguments: argparse.Namespace) -> dict[str, Any]:
    """JSON has no NaN and no infinity, so those are null."""

    def plain(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return None if isinstance(value, float) and not np.isfinite(value) else value

    facts = "estimator status converged message n_obs n_params log_likelihood log_posterior aic bic cov"
    table = fit.to_frame(arguments.level).rename(columns={"estimate": "params", "pvalue": "pvalues", "flag": "flags"})
    return {
        "model": arguments.model,
        "formula": arguments.formula,
        **{name: plain(getattr(fit, name)) for name in facts.split()},
        "level": arguments.level,
        "classes": None if fit.classes is None else fit.classes.tolist(),
        "dropped": fit.dropped.tolist(),
        **{name: {label: plain(value) for label, value in column.items()} for name, column in table.items()},
    }
