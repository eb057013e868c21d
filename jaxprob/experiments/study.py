"""A config, checked and laid out as work to do."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxprob.errors import InputError
from jaxprob.experiments.catalogue import Catalogue
from jaxprob.experiments.config import Section, blame, require_known
from jaxprob.experiments.estimators import Estimator
from jaxprob.experiments.sources import Resampling, Simulation, Source, with_known_classes
from jaxprob.experiments.tables import digest, read_entries
from jaxprob.model import Model
from jaxprob.results.fit import normal_quantile

# Saved runs count parts, so a change to their sizes needs a new `folder.FORMAT`.
_PART_ELEMENTS = 2**22  # 32 MiB for each copy of a part's data
_MOST_IN_PART, _MOST_IN_SLOW_PART = 2**14, 128  # about a second's work


class Group(NamedTuple):
    """Estimators that share their data, each under the key of its tally."""

    source: Source
    estimators: dict[str, Estimator]

    def parts(self, replicates: int) -> list[range]:
        """The replicates' numbers, in parts of nearly equal size. They rest on the config alone."""
        most = _MOST_IN_SLOW_PART if any(e.is_slow for e in self.estimators.values()) else _MOST_IN_PART
        size = max(4, min(most, _PART_ELEMENTS // self.source.width))  # so that no part has one resample only
        count = max(1, -(-replicates // size))
        return list(itertools.starmap(range, itertools.pairwise(replicates * i // count for i in range(count + 1))))


class Cell(NamedTuple):
    """One estimator at one grid point. Cells that differ in nothing that the estimator reads share a key."""

    point: dict[str, Any]
    estimator: Estimator
    key: str


@dataclass(frozen=True)
class Study:
    title: str
    seed: int
    replicates: int
    level: float
    is_simulated: bool
    grid: dict[str, list[Any]]
    groups: list[Group]
    cells: list[Cell]
    inputs: dict[str, Any]  # what the results rest on, beside the config
    dropped: int


def plan(config: Section, path: Path) -> Study:
    """Check everything that can be checked without fitting."""
    config.allow("title", "seed", "replicates", "level", "model", "data", "simulation", "estimators", "grid")
    is_simulated = "simulation" in config
    if is_simulated == ("data" in config):
        raise InputError("The config needs either [data] or [simulation], and not both.")
    title, seed = config.get("title", str, path.stem), config.count("seed", 0, least=0)
    replicates = config.count("replicates") if is_simulated else config.count("replicates", 0, least=0)
    if replicates == 1 and not is_simulated:
        raise InputError("A bootstrap needs replicates of at least 2. Leave the key out for a single fit.")
    normal_quantile(level := config.get("level", float, 0.95))

    catalogue = Catalogue(path.parent)
    model = catalogue.model(config.named("model"))
    estimators = _read_estimators(config, catalogue)
    grid = _read_grid(config.section("grid"))
    data_axes, dropped, inputs = [], 0, {"model file": catalogue.digests}
    if is_simulated:
        model = with_known_classes(model)
        estimators = [dataclasses.replace(e, model=with_known_classes(e.model)) for e in estimators]
        data_axes = ["n", "d", "correlation", *(key for key in grid if key.startswith("truth."))]
    else:
        class_entry = model.classes.entry if model.classes else None
        entries, dropped = read_entries(config.section("data"), path.parent, class_entry)
        inputs["data"] = {config.values["data"]["source"]: digest(entries)}
    axes = {estimator: estimator.axes for estimator in estimators}
    for key in grid:
        what = "key in grid" + " (no estimator names a solver with this setting)" * key.startswith("solver.")
        require_known(what, key, dict.fromkeys(itertools.chain(data_axes, *axes.values())))

    groups: dict[str, Group] = {}
    cells = []
    with catalogue.guard():
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            setting = {key: value for key, value in point.items() if key in data_axes}
            if (name := _key(setting)) not in groups:
                source = _simulation(config, setting, model, seed) if is_simulated else Resampling(entries, seed)
                groups[name] = Group(source, {})
            for estimator in estimators:
                own = {key: value for key, value in point.items() if key in axes[estimator] and key not in setting}
                if (key := _key([estimator.name, setting, own])) not in groups[name].estimators:
                    groups[name].estimators[key] = estimator.at(own)
                cells.append(Cell(point, groups[name].estimators[key], key))
        # Between them, the first and the last grid point have every estimator and the ends of every axis.
        for group in (groups[name] for name in dict.fromkeys([next(iter(groups)), next(reversed(groups))])):
            data = group.source.example()
            for estimator in group.estimators.values():
                with blame(f"estimators.{estimator.name}"):
                    estimator.check(data)
    return Study(title, seed, replicates, level, is_simulated, grid, list(groups.values()), cells, inputs, dropped)


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _read_estimators(config: Section, catalogue: Catalogue) -> list[Estimator]:
    section = config.section("estimators")
    if not section.values:
        raise InputError("The config needs an estimator. The line [estimators.MLE] is enough.")
    return [Estimator.read(name, section.section(name), config.named("model"), catalogue) for name in section.values]


def _read_grid(section: Section) -> dict[str, list[Any]]:
    """TOML reads `solver.max_steps` as a table within the grid, and this gives it back its dotted name."""
    grid: dict[str, list[Any]] = {}
    for key, values in section.values.items():
        if isinstance(values, dict):
            grid |= {f"{key}.{inner}": values for inner, values in _read_grid(section.section(key)).items()}
        elif not section.get(key, list) or len(set(map(_key, values))) < len(values):
            raise InputError(f"{section.name(key)} must list one value or more, each once.")
        else:
            grid[key] = [Section({key: v}, section.place).count(key) for v in values] if key in ("n", "d") else values
    return grid


def _simulation(config: Section, setting: dict[str, Any], model: Model, seed: int) -> Simulation:
    section = config.section("simulation")
    values = section.values | {key: value for key, value in setting.items() if not key.startswith("truth.")}
    truth = {key.removeprefix("truth."): value for key, value in setting.items() if key.startswith("truth.")}
    return Simulation(Section(values | {"truth": section.get("truth", dict, {}) | truth}, section.place), model, seed)
