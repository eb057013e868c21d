"""Running an experiment, or what is left of one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxprob.errors import require_choice
from jaxprob.experiments.config import blame, read_config
from jaxprob.experiments.folder import PLOTS, RECORD, TABLE, Folder, describe_run
from jaxprob.experiments.plots import draw
from jaxprob.experiments.report import summarise, tabulate, to_csv
from jaxprob.experiments.study import Study, plan
from jaxprob.experiments.sums import Tally
from jaxprob.extras import require
from jaxprob.progress import Progress
from jaxprob.results.fit import normal_quantile


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`table` is a pandas frame of what table.csv holds, and `files` lists everything that was written."""

    table: Any
    files: list[Path]
    summary: str

    def __repr__(self) -> str:
        return f"{self.summary}\nIn {self.files[0].parent}: {', '.join(file.name for file in self.files)}"


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    fresh: bool = False,
    plots: bool = True,
    progress: bool | str = "auto",
) -> Result:
    """Measure the bias, variance, RMSE and coverage of estimators. A run that was stopped resumes.

    Args:
        config: the path of a TOML file, or its contents as a dict.
        out: the output folder. By default, results/ and the config's name.
        fresh: discard the run that the folder holds.
        plots: whether to draw them.
        progress: True, False, or "auto" to show a bar for long work in a terminal or a notebook.

    Raises:
        InputError: if the config cannot be used, or the folder holds a different run.
    """
    require_choice("progress", progress, ("auto", True, False))
    for module in ("pandas", "matplotlib") if plots else ("pandas",):  # before the work, not after it
        require(module)
    section, path = read_config(config)
    study = plan(section, path)
    record = describe_run(section.values, study.seed, study.inputs)
    folder = Folder(Path("results", path.stem) if out is None else Path(out), record, fresh)
    tallies = _fit(study, folder, progress)
    table, names = tabulate(study, tallies), [TABLE, RECORD]
    folder.write(TABLE, to_csv(table))
    for measure, image in draw(study, table) if plots else ():
        folder.write(PLOTS[measure], image)
        names.append(PLOTS[measure])
    return Result(table, [folder.path / name for name in names], summarise(study, table, tallies))


def _fit(study: Study, folder: Folder, progress: bool | str) -> dict[str, Tally]:
    """Parts are merged in one order and saved exactly, so that stopping changes no digit."""
    keys = [key for group in study.groups for key in group.estimators]
    tallies = {key: tally for key in keys if (tally := folder.load(key))}
    reach, done = normal_quantile(study.level), 0
    with Progress(progress, "fits", len(keys) * max(study.replicates, 1)) as bar:
        for group in study.groups:
            for part, numbers in enumerate(group.parts(study.replicates)):
                fit = group.source.part(numbers)
                for key, estimator in group.estimators.items():
                    done += max(len(numbers), 1)
                    if key in tallies and tallies[key].parts > part:
                        continue
                    with blame(f"estimators.{estimator.name}"):
                        fits, facts = fit(estimator)
                    tally = Tally.of(fits, estimator.succeeded(fits.status), facts, reach)
                    tallies[key] = tallies[key].merge(tally) if part else tally
                    folder.save(key, tallies[key])
                    bar.update(done)
    return tallies
