"""The figures of an experiment against independent computations, the shipped configs, and resuming."""

import json
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import jaxprob as jp
from jaxprob.experiments import run, study
from jaxprob.experiments.config import read_config
from jaxprob.experiments.sums import Estimates, Moments, Tally

CONFIGS = Path(__file__).parents[1] / "configs"
Z = stats.norm.ppf(0.975)
COIN = {
    "replicates": 3000,
    "model": "bernoulli",
    "simulation": {"n": 10, "truth": {"p": 0.2}},
    "estimators": {"MLE": {}, "=MAP": {"method": "MAP", "prior": {"name": "Beta", "a": 2, "b": 2}}},
    "grid": {"a": [2, 5]},
}


def replicates_of(config):
    """The data that a config's first grid point is fitted to."""
    return study.plan(*read_config(config)).groups[0].source._draw(range(config["replicates"]))


def test_every_figure_for_a_coin_equals_numpy(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "_MOST_IN_PART", 700)
    table = run(COIN, tmp_path, plots=False).table
    heads = np.asarray(replicates_of(COIN)["y"]).sum(axis=1)
    count = len(heads)
    assert len(table) == 4
    for row in table.itertuples():
        ones, total = (heads, 10) if row.estimator == "MLE" else (heads + row.a - 1, 10 + row.a)
        p = ones / total
        errors, stderr = p - 0.2, np.sqrt(p * (1 - p) / total)
        covers, rmse = abs(errors) <= Z * stderr, np.sqrt(np.mean(errors**2))
        expected = {
            "bias": errors.mean(),
            "bias_mcse": stats.sem(p),
            "variance": p.var(ddof=1),
            "rmse": rmse,
            "rmse_mcse": stats.sem(errors**2) / (2 * rmse),
            "coverage": covers.mean(),
            "coverage_mcse": stats.sem(1.0 * covers),
            "mean_stderr": stderr[stderr > 0].mean(),
            "at_bound": (stderr == 0).sum(),
            "used": count,
            "converged": count,
        }
        assert {name: getattr(row, name) for name in expected} == pytest.approx(expected, rel=1e-6)
        assert row.variance_mcse == pytest.approx(stats.sem((p - p.mean()) ** 2), rel=0.01)  # equal to O(1 / count)
    assert abs(table.variance[0] - 0.2 * 0.8 / 10) < 4 * table.variance_mcse[0]

    saved, record = pd.read_csv(tmp_path / "table.csv"), json.loads((tmp_path / "record.json").read_text())
    assert saved.estimator.tolist() == ["MLE", "'=MAP"] * 2
    np.testing.assert_allclose(saved.bias, table.bias)
    assert (record["config"], record["seed"], record["versions"]["jaxprob"]) == (COIN, 0, jp.__version__)


def test_merged_moments_keep_their_digits_far_from_zero():
    values = 1e8 + np.random.default_rng(0).exponential(size=(1000, 2))
    merged = Moments.of(values[:0]).merge(Moments.of(values[:1])).merge(Moments.of(values[1:]))
    for power in (2, 3, 4):
        np.testing.assert_allclose(merged[power], ((values - values.mean(axis=0)) ** power).sum(axis=0), rtol=1e-6)


def test_failed_and_flagged_fits_are_counted_and_left_out():
    status = np.array(["converged"] * 5 + ["unbounded"])
    values = np.array([[1.0], [0.0], [np.inf], [50.0], [2.0], [90.0]])
    stderr, flags = np.array([[1.0], *[[np.nan]] * 3, [1.0], [np.nan]]), np.array([[0], [2], [2], [5], [0], [4]])
    fits = Estimates(["a"], status, values, stderr, flags)
    (row,) = Tally.of(fits, status == "converged", {"a": {"truth": 1.0}}, Z).rows()
    expected = {"used": 3, "bias": 0, "coverage": 2 / 3, "at_bound": 2, "no_interval": 1, "unbounded": 1}
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_logistic_coverage_agrees_with_a_statsmodels_loop(tmp_path):
    truth, count = np.array([1.0, -0.5, 0.3]), 500
    simulation = {"n": 500, "d": 2, "design": "random", "truth": {"w": truth[:2], "b": truth[2]}}
    config = {"replicates": count, "model": "logistic_regression", "simulation": simulation, "estimators": {"MLE": {}}}
    table = run(config, tmp_path, plots=False).table.set_index("parameter")
    ours = table.loc[["w[0]", "w[1]", "b"]]

    def loop(designs, outcomes):
        fits = [sm.Logit(y, np.c_[X, np.ones(500)]).fit(disp=0) for X, y in zip(designs, outcomes, strict=True)]
        errors = np.array([fit.params for fit in fits]) - truth
        return errors, abs(errors) <= Z * np.array([fit.bse for fit in fits])

    data = replicates_of(config)
    errors, covers = loop(np.asarray(data["X"]), np.asarray(data["y"]))
    np.testing.assert_allclose(ours.coverage, covers.mean(axis=0))
    np.testing.assert_allclose(ours.bias, errors.mean(axis=0), atol=1e-7)
    pooled = [np.sqrt(np.mean(errors[:, :2] ** 2)), stats.sem(covers[:, :2].mean(axis=1))]
    np.testing.assert_allclose(table.loc["w[*]", ["rmse", "coverage_mcse"]].tolist(), pooled, rtol=1e-6)

    random = np.random.default_rng(0)  # data of NumPy's own, which checks the simulation too
    designs = random.normal(size=(count, 500, 2))
    _, covers = loop(designs, random.binomial(1, special.expit(designs @ truth[:2] + truth[2])))
    assert (abs(ours.coverage - covers.mean(axis=0)) < 3 * np.hypot(ours.coverage_mcse, stats.sem(1.0 * covers))).all()


def test_bootstrap_of_a_proportion_has_the_binomial_variance(tmp_path):
    (tmp_path / "coin.csv").write_text("toss\n" + "tails\n" * 3 + "heads\n" * 7)
    data = {"source": tmp_path / "coin.csv", "y": "toss"}
    config = {"replicates": 2000, "model": "bernoulli", "data": data, "estimators": {"MLE": {}}}
    row = run(config, tmp_path / "out", plots=False).table.iloc[0]
    assert (row.estimate, row.stderr) == pytest.approx((0.3, np.sqrt(0.021)))
    assert abs(row.variance - 0.021) < 4 * row.variance_mcse
    assert abs(row.bias) < 4 * row.bias_mcse


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_config_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(CONFIGS)
    config = tomllib.loads(path.read_text())
    ((axis, values),) = study._read_grid(read_config(path)[0].section("grid")).items()
    config |= {"replicates": 8, "grid": {axis: values[:1]}, "title": r"$\nothing$"}
    study.plan(*read_config(config))  # checks every estimator, while only one pays for compiling its fits
    config["estimators"] = dict([config["estimators"].popitem()])
    result = run(config, tmp_path, plots=path.stem == "coin")
    assert np.isfinite(result.table.rmse).all() and (result.table.used >= 6).all()
    assert set(result.table.estimator) == set(config["estimators"])
    assert len(result.files) == (6 if path.stem == "coin" else 2)
    assert all(file.stat().st_size for file in result.files)


def test_a_killed_run_resumes_with_the_same_table(tmp_path):
    config, out = tmp_path / "coin.toml", tmp_path / "killed"
    config.write_text(
        'replicates = 2e5\nmodel = "bernoulli"\nsimulation = {n = 10, truth = {p = 0.2}}\n[estimators.MLE]'
    )
    with subprocess.Popen([sys.executable, "-m", "jaxprob", "run", config, "--out", out]) as process:
        while process.poll() is None and not list(out.glob("state/*.tally.json")):
            time.sleep(0.005)
        process.kill()
    (saved,) = out.glob("state/*.tally.json")
    assert 0 < json.loads(saved.read_text())["tally"]["statuses"]["converged"] < 2e5
    (out / "state" / "1.partial").write_text('{"half a')
    run(config, out, plots=False)
    run(config, tmp_path / "whole", plots=False)
    assert (out / "table.csv").read_bytes() == (tmp_path / "whole" / "table.csv").read_bytes()


def test_a_folder_is_never_shared_by_different_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = Path("coin.py"), Path("coin.csv")
    model.write_text("import jaxprob as jp\ncoin = jp.models.bernoulli()\n")
    data.write_text("y\n0\n1\n1\n1\n")
    config = {"model": "coin.py:coin", "data": {"source": "coin.csv", "y": "y"}, "estimators": {"MLE": {}}}
    assert run(config, "out", plots=False).table.estimate[0] == pytest.approx(0.75)
    with monkeypatch.context() as patch:
        patch.delattr("jaxprob.experiments.estimators.Estimator.fit")  # a finished run fits nothing
        run(config | {"title": "Another"}, "out", plots=False)
    with pytest.raises(jp.InputError, match=r"different config \(seed\).*--fresh"):
        run(config | {"seed": 1}, "out")
    for file, cause in ((model, "different model file"), (data, "different data")):
        file.write_text(file.read_text() + "0\n")
        with pytest.raises(jp.InputError, match=cause):
            run(config, "out")
        table = run(config, "out", fresh=True, plots=False).table
    assert table.estimate[0] == pytest.approx(0.6)

    (saved,) = Path("out/state").glob("*.tally.json")
    saved.write_text(saved.read_text().replace('"parts": 1', '"parts": 2'))
    with pytest.raises(jp.InputError, match="damaged"):
        run(config, "out")
    record = Path("out/record.json")
    record.write_text(record.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(jp.InputError, match="format 99"):
        run(config, "out")
    Path("table.csv").write_text("mine")
    with pytest.raises(jp.InputError, match="in the way"):
        run(config, ".", fresh=True)
