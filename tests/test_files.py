"""Saving, loading and pickling fits."""

import dataclasses
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import T8, T8_SLOPE, T8_SLOPE_ERROR, close, logistic, logistic_rows

import jaxprob as jp

# `python tests/test_files.py` writes them once for each format. Every later version must read them as they are.
FIXTURES = Path(__file__).parent / "fixtures"
FRAME = pd.DataFrame({"dose": T8["X"][:, 0] * 2, "arm": list("aaaabbbb"), "ill": np.array(["no", "yes"])[T8["y"]]})
LINE = pd.DataFrame({"x": [-1.0, 0, 1] * 2, "y": [0.0, 2, 2, 1, 0, 7], "site": list("pppqqq")})


def fits_to_keep():
    line = jp.models.linear_regression("y ~ x")
    return {
        "fit": jp.mle_estimate(jp.models.logistic_regression("ill ~ arm"), FRAME),
        "batch": jp.mle_estimate(line, LINE, by="site"),
        "path": jp.path(jp.models.ridge(formula="y ~ center(x)"), LINE, "lam", [4, 12]),
        "bootstrap": jp.bootstrap(line, LINE, 5, method="parametric"),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.jaxprob"


def reloaded(fit, path, model=None):
    fit.save(path)
    return jp.load(path, model)


def rewrite(path, old, new):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        assert old in source.read("fit.json").decode()
        target.writestr("fit.json", source.read("fit.json").decode().replace(old, new))
        target.writestr("arrays.bin", source.read("arrays.bin"))


def test_files_of_format_1_still_load():
    fit, batch, along, resampled = (
        jp.load(FIXTURES / f"{name}-1.jaxprob") for name in ("fit", "batch", "path", "bootstrap")
    )
    close([fit.params["w"], fit.stderr["w"]], [[T8_SLOPE], [T8_SLOPE_ERROR]])
    close(fit.predict({"arm": ["b", "a"]}), [0.75, 0.25])
    assert "positive class is 'yes'" in fit.summary()
    assert batch.groups.tolist() == ["p", "q"]
    close(batch[1].predict({"x": [1]}), 8 / 3 + 3)
    close(along.predict({"x": [1]})[:, 0], 2 + 8 / (4 + along.values))  # ridge: sum(x y) / (sum(x x) + lam)
    close(resampled.original.params["w"], 2)
    close(resampled.confint()["b"], np.quantile(resampled.params["b"], [0.025, 0.975]))


@pytest.mark.parametrize("name", ["fit", "batch", "path", "bootstrap"])
def test_every_kind_of_fit_survives_a_file_and_a_pickle(name, path):
    fit = jp.load(FIXTURES / f"{name}-1.jaxprob")
    for other in (reloaded(fit, path), pickle.loads(pickle.dumps(fit))):
        assert type(other) is type(fit) and other.summary() == fit.summary()
        pd.testing.assert_frame_equal(other.to_frame(), fit.to_frame(), check_exact=True)
        np.testing.assert_array_equal(other.predict(LINE.assign(arm="b")), fit.predict(LINE.assign(arm="b")))


def test_a_fresh_process_predicts_and_the_file_has_no_rows(path):
    random, knots = np.random.default_rng(0), [0.0]
    frame = pd.DataFrame(
        {"x": random.normal(size=5000), "g": random.choice([1, 5], 5000), "y": random.poisson(2, 5000)}
    )
    formula = "y ~ 0 + C(g, Sum) + bs(x, knots=knots) + poly(np.exp(x), 2) + offset(scale(g) / 9)"
    fit = jp.map_estimate(jp.models.poisson_regression(formula, prior=jp.priors.Normal(np.full(8, 2.0))), frame)
    fit.save(path)
    assert path.stat().st_size < 4000 and knots == fit.coding.context["knots"]
    assert len(pickle.dumps(fit)) < 10_000
    new = {"x": [0.3], "g": [5]}
    code = f"import jaxprob as jp; print(jp.load({str(path)!r}).predict({new}).item())"
    close(float(subprocess.check_output([sys.executable, "-c", code])), fit.predict(new), 1e-14)


def test_a_troubled_fit_keeps_its_diagnosis(path):
    with pytest.warns(jp.FitWarning):
        fit = jp.mle_estimate(jp.models.logistic_regression("ill ~ dose + arm"), FRAME, starts=2)
    other = reloaded(fit, path)
    assert other.trouble() == fit.trouble() and other.starts[1].status == fit.starts[1].status
    close(other.derive(lambda p: 2 * p["w"][0] + p["w"][1]), [T8_SLOPE, T8_SLOPE_ERROR], 1e-6)
    assert jp.lr_test(jp.mle_estimate(jp.models.logistic_regression("ill ~ 1"), FRAME), other).df == 1
    with pytest.raises(jp.InputError, match="does not have the data"):
        other.confint(method="profile")


def test_an_empirical_bayes_fit_keeps_its_marginal(path):
    fit = jp.empirical_bayes(jp.models.ridge(formula="y ~ x"), LINE)
    other = reloaded(fit, path)
    assert (other.summary(), other.aic, other.integrated) == (fit.summary(), fit.aic, ("w",))
    close(other.predict_interval(LINE), fit.predict_interval(LINE), 1e-14)


class Layer(NamedTuple):
    w: Any
    b: Any


def test_a_hand_written_model_is_passed_again(path):
    model = jp.Model(
        lambda p, data: logistic_rows(p["layer"]._asdict(), data),
        {"layer": Layer(jnp.zeros(1), 0.0), "unused": {}},
        predict=lambda p, data: data["X"] @ p["layer"].w,
    )
    fit = jp.mle_estimate(model, T8)
    close(reloaded(fit, path, model).predict(T8), fit.predict(T8))
    close(pickle.loads(pickle.dumps(fit)).predict(T8), fit.predict(T8))
    assert jp.load(path).summary() == fit.summary()
    with pytest.raises(jp.InputError, match="Pass the model again"):
        jp.load(path).predict(T8)
    with pytest.raises(jp.InputError, match="not the model of the saved fit"):
        jp.load(path, logistic())


def test_a_changed_built_in_model_is_not_taken_for_the_original(path):
    model = dataclasses.replace(jp.models.logistic_regression(), predict=lambda p, data: p["b"])
    with pytest.raises(jp.InputError, match="Pass the model again"):
        reloaded(jp.mle_estimate(model, T8), path).predict(T8)
    with pytest.raises(jp.InputError, match="has logistic_regression, not poisson_regression"):
        jp.load(FIXTURES / "fit-1.jaxprob", jp.models.poisson_regression("ill ~ arm"))


def test_a_model_that_cannot_be_pickled_leaves_the_estimates():
    lock = threading.Lock()
    fit = pickle.loads(pickle.dumps(jp.mle_estimate(logistic(predict=lambda p, data: lock and p["b"]), T8)))
    close(fit.params["w"], T8_SLOPE)
    with pytest.raises(jp.InputError, match="could not be pickled"):
        fit.predict(T8)


def test_a_formula_with_the_users_function_needs_the_model(path):
    def half(x):
        return x / 2

    model = jp.models.logistic_regression("ill ~ half(dose)")
    fit = jp.mle_estimate(model, FRAME)
    for other in (reloaded(fit, path, model), pickle.loads(pickle.dumps(fit))):
        close(other.predict({"dose": [2]}), 0.75)
    with pytest.raises(jp.InputError, match=r"half\(dose\).*Pass the model again"):
        jp.load(path).predict({"dose": [2]})
    rewrite(path, '"code": "half(dose)"', '"code": "half(dose.T)"')
    with pytest.raises(jp.InputError, match="this model's formulas do not"):
        jp.load(path, model)


@pytest.mark.parametrize(
    "code",
    [
        "open('mark', 'w')",
        "np.save('mark', x)",
        "x.to_csv('mark')",
        "I(np).save('mark', x)",
        "x.__class__",
        "[v for v in x]",
    ],
)
def test_a_stored_formula_is_held_to_the_allowed_list(code, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.write_bytes((FIXTURES / "path-1.jaxprob").read_bytes())
    rewrite(path, "center(x)", code)
    with pytest.raises(jp.InputError, match="not among what a file may run"):
        jp.load(path).predict(LINE)
    assert os.listdir() == [path.name]


def test_bad_files(path):
    whole, arrays = (FIXTURES / "fit-1.jaxprob").read_bytes(), io.BytesIO()
    np.savez(arrays, x=[1])
    damaged = [b"", whole[:3], whole[:500], whole[:-1], whole[:200] + bytes(9) + whole[209:]]
    foreign = [pickle.dumps(T8), json.dumps({}).encode(), arrays.getvalue()]
    for contents, message in ((damaged, "truncated or damaged"), (foreign, "not a file that fit.save wrote")):
        for content in contents:
            path.write_bytes(content)
            with pytest.raises(jp.InputError, match=message):
                jp.load(path)
    for old, new, message in [
        ('"version": 1', '"version": 2', "format 2.*Upgrade"),
        ('"kind": "Spec"', '"kind": "Path"', "does not know"),
        ('"name": "logistic_regression"', '"name": "parts"', "does not know"),
        ('"<f8"', '"O"', "damaged"),
    ]:
        path.write_bytes(whole)
        rewrite(path, old, new)
        with pytest.raises(jp.InputError, match=message):
            jp.load(path)
    with pytest.raises(jp.InputError, match="Cannot read"):
        jp.load(path.with_name("absent"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=path.name):
        jp.load(FIXTURES / "fit-1.jaxprob").save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


if __name__ == "__main__":
    from jaxprob.interop.saved_fits import VERSION

    for kind, kept in fits_to_keep().items():
        kept.save(FIXTURES / f"{kind}-{VERSION}.jaxprob")
