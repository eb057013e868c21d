"""Where replicates come from: a simulation with known parameters, or resamples of real data."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jaxprob.data.batched import batched, member_of
from jaxprob.data.table import Table
from jaxprob.errors import FitWarning, InputError
from jaxprob.experiments.config import Section, blame, require_known
from jaxprob.experiments.estimators import Estimator, gather
from jaxprob.experiments.sums import Estimates, Facts
from jaxprob.inference.bootstrap import bootstrap
from jaxprob.inference.simulation import simulate
from jaxprob.model import Model
from jaxprob.parameters.specs import Spec, fit_shape, to_numbers
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import FLAGS


class Source(Protocol):
    width: int  # roughly, the numbers that one replicate holds in memory

    def example(self) -> Any:
        """The data of one replicate, to check estimators against."""

    def part(self, numbers: range) -> Callable[[Estimator], tuple[Estimates, Facts]]:
        """A function that fits these replicates, giving every estimator the same data."""


def seed_for(*purpose: object) -> int:
    """Independent seeds for different purposes, whatever the order in which they are needed."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:6], "big")


class Simulation:
    """Data drawn from the model, at one grid point's n, d and true values."""

    def __init__(self, section: Section, model: Model, seed: int) -> None:
        section.allow("n", "d", "design", "correlation", "entries", "truth")
        self.n, self.d = section.count("n"), section.count("d", None)
        self.is_random = section.choice("design", ("fixed", "random"), "fixed") == "random"
        self.correlation = section.get("correlation", float, 0.0)
        if not 0 <= self.correlation < 1:
            raise InputError(f"simulation.correlation must be at least 0 and below 1, not {self.correlation}.")
        if self.d is None and ("design" in section or "correlation" in section):
            raise InputError("simulation.design and simulation.correlation describe X, which needs simulation.d.")
        self.model, self.seed = model, seed_for(seed, self.n, self.d)
        classes = model.classes.values if model.classes else None
        self.data: dict[str, Any] = {"y": np.resize([0.0] if classes is None else classes, self.n)}
        for name, value in section.get("entries", dict, {}).items():
            self.data[name] = fit_shape(value, (self.n,), f"simulation.entries.{name}")
        if self.d is not None:
            self.data["X"] = self._design(0)
        with blame("simulation (X needs simulation.d)" if self.d is None else "simulation"):
            declared = model.params(Table(self.data, model.classes)) if callable(model.params) else model.params
        structure, truth = Structure(declared, model.hyper or {}), section.section("truth")
        truth.allow(*(leaf.path for leaf in structure.leaves))
        self.params = {
            leaf.path: leaf.spec.init
            if leaf.is_hyper and leaf.path not in truth
            else _true_value(truth, leaf.path, leaf.spec, seed)
            for leaf in structure.leaves
        }
        self.truth = dict(zip(structure.labels, np.hstack([v.ravel() for v in self.params.values()]), strict=True))
        self.width = self.n * (self.d + 1 if self.is_random else 1) + structure.size**2

    def example(self) -> Any:
        with blame("simulation"):
            return member_of(self._draw(range(1)), 0)

    def part(self, numbers: range) -> Callable[[Estimator], tuple[Estimates, Facts]]:
        draw = functools.cache(lambda: self._draw(numbers))

        def fit(estimator: Estimator) -> tuple[Estimates, Facts]:
            if estimator.is_slow:  # a batch would give all its members the same minibatches and random starts
                seeds = (seed_for(self.seed, "solver", number) for number in numbers)
                fits = gather([estimator.fit(member_of(draw(), i), seed) for i, seed in enumerate(seeds)])
            else:
                fits = gather([estimator.fit(draw(), self.seed)])
            return fits, {label: {"truth": float(self.truth.get(label, np.nan))} for label in fits.labels}

        return fit

    def _design(self, number: int) -> np.ndarray:
        """Standard normal columns, every pair of which has the same correlation."""
        noise = np.random.default_rng([self.seed, number]).standard_normal((self.n, self.d + 1))
        return np.sqrt(1 - self.correlation) * noise[:, 1:] + np.sqrt(self.correlation) * noise[:, :1]

    def _draw(self, numbers: range) -> dict[str, Any]:
        design = {"X": batched(np.stack([self._design(number) for number in numbers]))} if self.is_random else {}
        return simulate(self.model, self.params, self.data | design, len(numbers), self.seed, first=numbers.start)


def with_known_classes(model: Model) -> Model:
    """A replicate may lack a class, so a simulation cannot read the classes off its data."""
    coding = model.classes
    if coding is None or coding.values is not None:
        return model
    if coding.count is None:
        raise InputError("To simulate this model, list its classes beside its name: classes = [0, 1, 2].")
    return dataclasses.replace(model, classes=dataclasses.replace(coding, values=list(range(coding.count))))


def _true_value(truth: Section, name: str, spec: Spec, seed: int) -> np.ndarray:
    given = truth.get(name, (float, list, dict))
    if isinstance(given, dict):
        given = _draw_value(truth.section(name), spec, np.random.default_rng(seed_for(seed, "truth", name)))
    value = fit_shape(to_numbers(given, truth.name(name)), spec.shape, truth.name(name))
    if not spec.domain.contains(value):
        raise InputError(f"{truth.name(name)} must be {spec.domain.describe()}.")
    return np.asarray(value)


def _draw_value(section: Section, spec: Spec, random: np.random.Generator) -> np.ndarray:
    defaults = {"normal": {"mean": 0.0, "scale": 1.0}, "uniform": {"low": 0.0, "high": 1.0}}
    section.allow("draw", "nonzero", "norm", *defaults["normal"], *defaults["uniform"])
    kind = require_known(section.name("draw"), section.get("draw", str), defaults)
    section.allow("draw", "nonzero", "norm", *defaults[kind])
    try:
        value = getattr(random, kind)(*(section.get(k, float, v) for k, v in defaults[kind].items()), spec.shape)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{section.place} cannot be drawn: {error}.") from None
    if "nonzero" in section and value.ndim:
        value[section.count("nonzero") :] = 0
    if spec.reference is not None:
        value = np.where(spec.reference, spec.init, value)
    return np.asarray(value * section.get("norm", float) / np.linalg.norm(value) if "norm" in section else value)


class Resampling:
    """Real data. Each estimator's fit to all of it stands for the truth, and replicates resample its rows."""

    def __init__(self, entries: dict[str, Any], seed: int) -> None:
        self.entries, self.seed = entries, seed
        columns = sum(np.prod(np.shape(values)[1:], dtype=int) for values in entries.values())
        self.width = len(next(iter(entries.values()))) + int(columns + 1) ** 2

    def example(self) -> Any:
        return self.entries

    def part(self, numbers: range) -> Callable[[Estimator], tuple[Estimates, Facts]]:
        return functools.partial(self._fit, numbers)

    def _fit(self, numbers: range, estimator: Estimator) -> tuple[Estimates, Facts]:
        original = estimator.fit(self.entries, self.seed)
        fits = gather([original])
        facts = {
            label: {"truth": float(value), "stderr": float(stderr), "status": original.status, "flag": str(FLAGS[flag])}
            for label, value, stderr, flag in zip(fits.labels, *(array[0] for array in fits[2:]), strict=True)
        }
        if not numbers or not estimator.succeeded(original.status):
            return Estimates(fits.labels, *(array[:0] for array in fits[1:])), facts
        seed = seed_for(self.seed, numbers.start)
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # failures are counted
            resampled = bootstrap(
                estimator.model,
                self.entries,
                len(numbers),
                estimator=estimator.method,
                seed=seed,
                progress=False,
                **estimator.options,
            )
        return gather([resampled]), facts
