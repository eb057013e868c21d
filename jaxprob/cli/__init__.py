"""The command line."""

import argparse
import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxprob.cli import fitting
from jaxprob.errors import InputError
from jaxprob.version import __version__

_BAD_INPUT, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _run(arguments: argparse.Namespace) -> int:
    from jaxprob import experiments  # which `fit` need not wait for

    print(experiments.run(arguments.config, arguments.out, fresh=arguments.fresh, plots=arguments.plots))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxprob", description="Maximum-likelihood and MAP estimates for any JAX likelihood.")
    parser.add_argument("--version", action="version", version=f"jaxprob {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    about = "fit a regression to a table, and print its summary"
    statuses = "The exit status is 0, 1 if the fit did not converge, or 2 for bad input."
    fit = commands.add_parser("fit", help=about, description=f"{about.capitalize()}. {statuses}")
    fitting.add_arguments(fit)
    fit.set_defaults(command=fitting.fit_file)

    about = "measure the bias, variance, RMSE and coverage of estimators"
    run = commands.add_parser("run", help=about, description=f"{about.capitalize()}. A stopped run resumes.")
    run.add_argument("config", metavar="CONFIG.toml", help="the experiment")
    run.add_argument("--out", metavar="DIR", help="the output folder (default: results/CONFIG)")
    run.add_argument("--fresh", action="store_true", help="discard the run that the output folder holds")
    run.add_argument("--no-plots", dest="plots", action="store_false", help="draw no plots")
    run.set_defaults(command=_run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        arguments = _parser().parse_args(argv)
        return int(arguments.command(arguments))
    except (InputError, OSError, ModuleNotFoundError) as error:
        print("jaxprob:", *str(error).split(), file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("jaxprob: interrupted.", file=sys.stderr)
        return _INTERRUPTED


def launch() -> int:
    """`main`, for a process that ends with it. Searching the imported libraries for garbage would add a quarter."""
    gc.freeze()
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    return status
