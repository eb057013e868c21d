"""What a Fit offers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from common import T8, T8_SLOPE, T8_SLOPE_ERROR, close, logistic, normal

import jaxprob as jp
from jaxprob import models


def test_summary():
    data = {"X": pd.DataFrame({"treated": T8["X"][:, 0]}), "y": np.where(T8["y"], "yes", "no")}
    fit = jp.mle_estimate(models.logistic_regression(), data)
    assert repr(fit) == repr(fit.summary()) == str(fit.summary())
    assert fit.summary().splitlines() == [
        "Maximum likelihood: converged",
        "8 observations, 2 parameters, Newton",
        "log-likelihood -4.4987, AIC 13.00, BIC 13.16",
        "",
        "            estimate  std. error    2.5%  97.5%  p-value",
        "w[treated]   2.19722       1.633  -1.003  5.398   0.1785",
        "b           -1.09861       1.155  -3.362  1.165   0.3414",
        "",
        f"Converged in {fit.steps} steps.",
        "The positive class is 'yes', against 'no'.",
    ]


def test_frame_and_pickle():
    frame = pickle.loads(pickle.dumps(jp.mle_estimate(logistic(), T8))).to_frame()
    close(frame.loc["w[0]", ["estimate", "stderr"]].tolist(), [T8_SLOPE, T8_SLOPE_ERROR])


def test_skipping_the_covariance():
    fit = jp.mle_estimate(logistic(), T8, cov=None)
    assert fit.converged
    assert fit.covariance is None
    assert np.isnan(fit.stderr["w"]).all()
    assert np.isnan(fit.confint()["b"]).all()


def test_history_is_the_objective_at_each_step():
    fit = jp.mle_estimate(normal(), {"y": [1.0, 2.0, 6.0]})
    assert len(fit.history) == fit.steps
    close(fit.history[-1], -fit.log_posterior)


def test_derive_takes_arrays_and_dicts():
    fit = jp.mle_estimate(normal(), {"y": [1.0, 2.0, 6.0]})
    sd = np.sqrt(14 / 3)
    value, error = fit.derive(lambda params: {"quantiles": params["mean"] + np.array([0, 2]) * params["sd"]})
    close(value["quantiles"], [3, 3 + 2 * sd])
    close(error["quantiles"], sd * np.sqrt([1 / 3, 1]))


def test_predict_matches_columns_by_name():
    frame = pd.DataFrame({"u": [0.0, 1, 2, 4], "v": [1.0, 0, 5, 2]})
    fit = jp.mle_estimate(models.linear_regression(), {"X": frame, "y": [1.0, 2, 2, 7]})
    close(fit.predict({"X": frame[["v", "u"]]}), fit.predict({"X": frame.to_numpy()}))
    with pytest.raises(jp.InputError, match="lacks the fitted column 'v'"):
        fit.predict({"X": frame[["u"]]})


def test_bad_requests():
    fit = jp.mle_estimate(models.logistic_regression(), T8)
    for call, match in (
        (lambda: fit.confint(95), "level"),
        (lambda: fit.confint(names=["ww"]), "Did you mean 'w'"),
        (lambda: fit.predict({"X": np.ones((2, 3))}), "3 columns"),
        (lambda: fit.predict({"x": np.ones((2, 1))}), "'X'"),
        (lambda: jp.mle_estimate(logistic(), T8).predict(T8), "no predict function"),
    ):
        with pytest.raises(jp.InputError, match=match):
            call()


def test_progress(capsys):
    jp.mle_estimate(logistic(), T8)
    assert not capsys.readouterr().err
    jp.mle_estimate(logistic(), T8, progress=True)
    assert "steps" in capsys.readouterr().err
