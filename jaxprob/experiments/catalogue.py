"""Models, priors and solvers, built from their names in a config."""

import contextlib
import hashlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxprob import models, priors, solvers
from jaxprob.errors import InputError
from jaxprob.experiments.config import Section, blame, require_known
from jaxprob.files import read_bytes
from jaxprob.model import Model


class Catalogue:
    """Builds models, and runs each model file once. `digests` tells whether those files have changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests: dict[str, str] = {}
        self._modules: dict[str, types.ModuleType] = {}

    def model(self, section: Section, prior: Section | None = None) -> Model:
        """`prior` replaces the section's own."""
        name, arguments = section.get("name", str), section.without("name", "prior")
        prior = prior or (section.named("prior") if "prior" in section else None)
        if prior is not None:
            arguments["prior"] = _build(prior, _subclasses(priors, priors.Prior))
        file, _, attribute = name.rpartition(":")
        if not file and name.endswith(".py"):
            raise InputError(f"{section.name('name')} must also name the model in the file: '{name}:model'.")
        known = vars(self._module(file)) if file else {name: getattr(models, name) for name in models.__all__}
        known = {key: value for key, value in known.items() if isinstance(value, Model) or callable(value)}
        model = known[require_known(f"model in {file}" if file else section.name("name"), attribute, known)]
        if "prior" in arguments and (isinstance(model, Model) or not _accepts(model, "prior")):
            raise InputError(f"The model {name} takes no prior. Set its hyperparameters, if it has any, with `fixed`.")
        if isinstance(model, Model):
            Section(arguments, section.place).allow("name")
            return model
        with self.guard():
            model = _call(model, arguments, section)
        if not isinstance(model, Model):
            raise InputError(f"{name} must return a jp.Model, not {model!r:.80}.")
        return model

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An exception in a model file is bad input, reported with its line."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            files = {str(self.folder / file) for file in self.digests}
            frames: list[Any] = [*traceback.extract_tb(error.__traceback__), *[error] * isinstance(error, SyntaxError)]
            if not (frames := [frame for frame in frames if frame.filename in files]):
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"{frames[-1].filename}, line {frames[-1].lineno}: {cause}") from error

    def _module(self, file: str) -> types.ModuleType:
        if file not in self._modules:
            # The bytes that are hashed are the ones that run, which an import's cached bytecode would not ensure.
            path = self.folder / file
            source = read_bytes(path)
            self.digests[file] = hashlib.sha256(source).hexdigest()
            module = self._modules[file] = types.ModuleType(f"_jaxprob_model_{self.digests[file][:16]}")
            module.__file__, sys.modules[module.__name__] = str(path), module
            with self.guard():
                exec(compile(source, str(path), "exec"), vars(module))
        return self._modules[file]


def inverse_time(init_value: float, decay_steps: float, power: float = 1.0) -> Callable[[Any], Any]:
    """The schedule init_value / (1 + k / decay_steps) ** power of Robbins and Monro, which optax lacks."""
    if min(init_value, decay_steps, power) <= 0:
        raise InputError("init_value, decay_steps and power must be positive.")
    return lambda step: init_value / (1 + step / decay_steps) ** power


def solver_settings(section: Section) -> list[str]:
    """The settings that the named solver has."""
    return list(inspect.signature(_look_up(section, _subclasses(solvers, solvers.Solver))).parameters)


def build_solver(section: Section) -> solvers.Solver:
    settings = _with_optax(section)
    if isinstance(settings.values.get("tol"), str):  # TOML has no null
        section.choice("tol", ("none",))
        settings.values["tol"] = None
    if "max_steps" in section:
        settings.values["max_steps"] = section.count("max_steps")
    section.get("average", bool, None)
    return _build(settings, _subclasses(solvers, solvers.Solver))


def _with_optax(section: Section) -> Section:
    """The section with each table in it built into an optax optimizer or schedule."""
    values = dict(section.values)
    for key in (key for key, value in section.values.items() if isinstance(value, dict)):
        import optax

        module = optax if key == "optimizer" else optax.schedules
        known = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
        values[key] = _build(_with_optax(section.section(key)), known | {"inverse_time": inverse_time})
    return Section(values, section.place)


def _subclasses(module: types.ModuleType, base: type) -> dict[str, Any]:
    """The classes that a user can choose, which leaves out those that only group others."""
    found = {name: value for name, value in vars(module).items() if isinstance(value, type) and issubclass(value, base)}
    groups = {base, priors.CoefficientPrior}
    return {name: value for name, value in found.items() if value not in groups and not name.startswith("_")}


def _look_up(section: Section, known: dict[str, Any]) -> Any:
    return known[require_known(section.name("name"), section.get("name", str), known)]


def _build(section: Section, known: dict[str, Any]) -> Any:
    function = _look_up(section, known)
    try:
        return _call(function, section.without("name"), section)
    except TypeError as error:
        raise InputError(f"A value in {section.place} has the wrong type: {error}.") from None


def _accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())


def _call(function: Callable[..., Any], arguments: dict[str, Any], section: Section) -> Any:
    parameters = inspect.signature(function).parameters
    Section(arguments, section.place).allow("name", *parameters, *(k for k in arguments if _accepts(function, k)))
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and name not in arguments:
            raise InputError(f"The config needs {section.name(name)}.")
        if isinstance(parameter.default, bool):  # "false", in quotes, would count as true
            section.get(name, bool, None)
    with blame(section.place):
        return function(**arguments)
