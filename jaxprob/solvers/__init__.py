"""Solvers. They move a flat vector within a box, and know nothing of models or data."""

from jaxprob.solvers.options import GD, LBFGS, SGD, Newton, Optax, Solver

__all__ = ["GD", "LBFGS", "SGD", "Newton", "Optax", "Solver"]
