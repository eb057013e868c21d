"""Each plot draws the result's own numbers, and renders."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from common import T8, T8_INTERCEPT, T8_SLOPE, close, logistic, normal_mean
from matplotlib.figure import Figure

import jaxprob as jp
from jaxprob import models, plots

NAME = r"$\nocommand$"  # as a formula, it would fail to render
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(80, 45))).rename(columns={0: NAME})
WIDE = {"X": X, "y": 3 * X[NAME].to_numpy() + RANDOM.normal(size=80)}
DATA = {**WIDE, "X": X.iloc[:, :2]}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    return jp.mle_estimate(models.linear_regression(), DATA)


@pytest.fixture(scope="module")
def coins():
    return jp.mle_estimate(models.bernoulli(), {"y": jp.batched(np.random.default_rng(1).random((400, 10)) < 0.3)})


def rendered(axes):
    np.ravel(axes)[0].figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return axes


def marks(ax, marker):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def bars(ax):
    return np.array(ax.collections[0].get_segments())[..., 0]


def rows(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def legend(ax):
    return [text.get_text() for text in (ax.get_legend() or ax.figure.legends[0]).get_texts()]


def test_estimates(fit):
    ax, frame = rendered(fit.plot(level=0.9)), fit.to_frame(0.9)
    assert rows(ax) == [f"w[{NAME}]", "w[1]", "b", "sigma"]
    close(marks(ax, "o")[:, 0], frame["estimate"])
    close(bars(ax), frame[["lower", "upper"]])


def test_estimates_by_name_on_given_axes(fit):
    ax = Figure().add_subplot()
    assert plots.estimates(fit, ["sigma", "w[1]"], ax=ax) is ax
    assert rows(ax) == ["sigma", "w[1]"]
    close(bars(ax), fit.to_frame().loc[rows(ax), ["lower", "upper"]])
    assert not plt.get_fignums()


def test_a_flagged_estimate_has_no_wald_bar_and_an_infinite_end_is_an_arrow():
    with pytest.warns(jp.FitWarning):
        fit = jp.mle_estimate(logistic(), {**T8, "y": np.array([1, 0, 0, 0, 1, 1, 1, 1])})
    wald, profile = rendered(fit.plot()), fit.plot(method="profile")
    assert rows(wald) == ["w[0] (unbounded)", "b"]
    assert len(bars(wald)) == 1
    edge = profile.get_xlim()[1]
    close(bars(profile)[0], [fit.confint(method="profile")["w"][0, 0], edge])
    assert {tuple(point) for point in marks(profile, ">")} == {(edge, 0)}


def test_many_estimates_are_all_drawn_and_some_labelled():
    fit = jp.map_estimate(models.lasso(20.0), WIDE)
    ax = rendered(fit.plot())
    assert len(marks(ax, "o")) == 47  # not the held lam
    assert (len(rows(ax)), rows(ax)[-1]) == (20, "sigma")
    assert legend(ax) == [f"{(fit.params['w'] == 0).sum()} zero"]


def test_integrated_parameters_are_drawn_only_by_name():
    fit = jp.empirical_bayes(models.ridge(), DATA)
    assert rows(fit.plot()) == ["b", "sigma", "lam"]
    close(bars(fit.plot("w")), fit.confint()["w"])


def test_a_posterior():
    posterior = jp.sample(normal_mean(), {"y": [1.0, 2.0, 6.0]}, method="laplace")
    draws = posterior.draws["mean"]
    close(bars(plots.estimates(posterior, level=0.5))[0], np.quantile(draws, [0.25, 0.75]))
    close([line.get_ydata() for line in plots.traces(posterior).lines], draws)


def test_histories_share_axes():
    newton, descent = (jp.mle_estimate(logistic(), T8, solver=s) for s in (None, jp.solvers.GD(tol=None, max_steps=3)))
    close(plots.history(newton).lines[0].get_ydata(), newton.history)
    best = -newton.log_posterior
    ax = rendered(plots.history(descent, best=best, label=NAME, ax=plots.history(newton, best=best)))
    close(ax.lines[1].get_ydata(), descent.history - best)
    assert (legend(ax), ax.get_yscale()) == (["Newton", NAME], "log")
    assert ax.lines[0].get_color() != ax.lines[1].get_color()


def test_a_profile_crosses_its_line_at_the_ends_of_the_interval(fit):
    label = f"w[{NAME}]"
    ax = rendered(fit.profile(label, fit.confint(0.9, "profile", label)[label]).plot(level=0.9))
    close(ax.lines[0].get_ydata(), ax.lines[1].get_ydata(), 1e-6)  # the tolerance of the search for the ends
    assert ax.get_xlabel() == label


def test_a_path_names_its_largest_coefficients():
    fits = jp.path(models.lasso(), WIDE, "lam", [100, 1, 10])
    ax = rendered(fits.plot())
    close(ax.lines[0].get_xydata(), np.column_stack([fits.values, fits.params["w"][:, 0]])[[1, 2, 0]])
    assert (legend(ax)[0], legend(ax)[-1], ax.get_xscale()) == (f"w[{NAME}]", "39 others", "log")
    assert legend(fits.plot("b")) == ["b"]


def test_cross_validation_with_no_penalty_among_the_values():
    result = jp.cross_validate(models.ridge(), DATA, "lam", [0, 1, 10, 100], folds=2)
    ax = rendered(result.plot())
    close(ax.lines[0].get_xydata(), np.column_stack([result.values, result.mean]))
    assert [line.get_xdata()[0] for line in ax.lines[1:]] == [result.best, result.one_se]
    assert ax.get_xscale() == "symlog"


def test_a_sampling_distribution_of_counts_has_a_bar_for_each(coins):
    ax = rendered(coins.plot(truth={"p": 0.3}))
    counts = np.bincount(np.round(10 * coins.params["p"]).astype(int))
    # Bars are as wide as the step between estimates, which are exact to the solver's tolerance.
    close([bar.get_height() * bar.get_width() for bar in ax.patches], counts / 400, 1e-6)
    assert ax.lines[-1].get_xdata()[0] == 0.3


def test_a_bootstrap_counts_the_fits_that_it_leaves_out():
    with pytest.warns(jp.FitWarning):
        fits = jp.bootstrap(logistic(), T8, 20)
    axes = rendered(fits.plot())
    assert axes[0].get_title("right").startswith(f"{(~fits.converged).sum()} of 20")
    close([ax.lines[-1].get_xdata()[0] for ax in axes], [T8_SLOPE, T8_INTERCEPT])
    ax = plots.estimates(fits, "b", level=0.2)
    close(bars(ax)[0], fits.confint(0.2)["b"])


def test_traces():
    draws = {"held": np.ones((2, 9)), NAME: RANDOM.normal(size=(2, 9)), "w": RANDOM.normal(size=(2, 9, 3, 5))}
    axes = rendered(plots.traces(draws, ax=Figure().subplots(2)))
    assert [ax.get_title() for ax in axes] == [NAME, "w[0,0]"]
    close([line.get_ydata() for line in plots.traces(draws, "w[2,1]").lines], draws["w"][..., 2, 1])
    axes = plots.traces(draws)
    assert len(axes) == 12
    assert "12 of 16" in axes[0].figure.get_suptitle()


def test_bad_requests(fit, coins):
    for call, match in (
        (lambda: fit.plot("sigm"), "Did you mean 'sigma'"),
        (lambda: fit.plot([]), "nothing to plot"),
        (lambda: fit.plot(level=95), "level"),
        (lambda: fit.plot(ax=Figure()), "ax must be matplotlib axes"),
        (lambda: plots.estimates(coins), "sampling_distribution"),
        (lambda: plots.sampling_distribution(fit), "jp.plots.estimates"),
        (lambda: plots.path(fit), "jp.path, not a Fit"),
        (lambda: plots.profile(fit), "fit.profile"),
        (lambda: plots.cross_validation(fit), "jp.cross_validate"),
        (lambda: coins.plot(truth=0.3), "truth must map names"),
        (lambda: coins.plot(truth={"p": [0.3, 0.7]}), "must have shape"),
        (lambda: plots.traces({"mu": np.ones(9)}), "chains, draws"),
        (lambda: plots.traces({"w": np.ones((2, 9, 3))}, "w", ax=Figure().add_subplot()), "3 panels, but ax has 1"),
    ):
        with pytest.raises(jp.InputError, match=match):
            call()
    assert not plt.get_fignums()
