"""What a posterior reports and computes, and how sampling refuses or warns."""

import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import close, compilations, logistic_data, normal_mean
from scipy import stats
from scipy.special import expit

import jaxprob as jp
from jaxprob import logpdf, models, priors
from jaxprob.objective import runtime
from jaxprob.progress import Progress
from jaxprob.sampling import nuts
from jaxprob.sampling.diagnostics import measure_mixing
from jaxprob.sampling.methods import pareto_k

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # ArviZ 0.23 announces its successor once a day
    import arviz

MODEL = models.logistic_regression(prior=priors.Normal(2.0))
Y = {"y": np.array([1.0, 2.0, 6.0])}


def labelled(seed=0):
    """Its first row has a missing value."""
    data = logistic_data(61, 2, seed)
    data["X"][0, 0] = np.nan
    return {"X": pd.DataFrame(data["X"], columns=["age", "dose"]), "y": np.where(data["y"], "yes", "no")}


@pytest.fixture(scope="module")
def posterior():
    return jp.sample(MODEL, labelled(), missing="drop")


def test_fields_and_summary(posterior):
    assert {name: draws.shape for name, draws in posterior.draws.items()} == {
        "w": (4, 1000, 2),
        "b": (4, 1000),
        "scale": (4, 1000),
    }
    assert type(posterior.draws["w"]) is np.ndarray
    assert (posterior.divergences, posterior.message, posterior.pareto_k) == (0, "", None)
    assert "dense mass matrix seeded from the Hessian" in posterior.description
    frame = posterior.to_frame(level=0.5)
    assert list(frame.index) == ["w[age]", "w[dose]", "b", "scale"]
    close(frame.loc["b", ["lower", "upper"]], np.quantile(posterior.draws["b"], [0.25, 0.75]))
    close(frame[["lower", "upper"]][:2], posterior.interval(0.5)["w"])
    assert frame.loc["scale", "sd"] == 0
    for text in (repr(posterior), posterior._repr_html_()):
        assert all(part in text for part in ("w[dose]", "R-hat", "tail ESS", "0 divergences", "fixed", "dropped"))


def test_predictions_and_simulations_follow_each_draw(posterior):
    new = pd.DataFrame({"dose": [0.5, -1.0], "age": [1.0, 0.0]})
    expected = expit(posterior.draws["w"] @ new[["age", "dose"]].to_numpy().T + posterior.draws["b"][..., None])
    close(posterior.predict({"X": new}), expected)
    close(posterior.predict({"X": new}, thin=10), expected[:, ::10])
    drawn = posterior.simulate({"X": new})
    assert list(drawn) == ["y"] and set(drawn["y"].ravel()) == {"no", "yes"}
    close((drawn["y"] == "yes").mean(axis=(0, 1)), expected.mean(axis=(0, 1)), 4 * 0.5 / np.sqrt(4000))
    assert posterior.simulate(thin=100)["y"].shape == (4, 10, 60)


def test_arviz_agrees_and_runs_loo(posterior):
    converted, data = posterior.to_arviz(), labelled()
    assert list(converted.posterior.data_vars) == ["w", "b"]
    close(converted.posterior["w"].sel(w_dim_0="dose"), posterior.draws["w"][..., 1])
    p = expit(posterior.draws["w"] @ data["X"].to_numpy()[1:].T + posterior.draws["b"][..., None])
    rows = stats.bernoulli.logpmf(data["y"][1:] == "yes", p)
    close(converted.log_likelihood["rows"], rows)
    close(arviz.rhat(converted)["w"], posterior.rhat["w"])
    close(arviz.ess(converted)["w"], posterior.ess["w"])
    loo = arviz.loo(converted)
    # With few parameters the weights hardly need smoothing, so plain importance sampling is near.
    plain = -np.log(np.exp(-rows).mean(axis=(0, 1))).sum()
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(plain, abs=0.05)


@pytest.mark.parametrize(("memory", "shift", "length"), [(0.0, 0, 500), (0.9, 0, 501), (-0.6, 0, 300), (0.5, 2, 200)])
def test_diagnostics_match_arviz(memory, shift, length):
    noise = np.random.default_rng(0).standard_t(4, (4, length))
    for t in range(1, length):
        noise[:, t] += memory * noise[:, t - 1]
    draws = np.round(noise + shift * np.arange(4)[:, None], 1)  # with ties
    data = arviz.convert_to_dataset({"x": draws})
    expected = arviz.rhat(data), arviz.ess(data), arviz.ess(data, method="tail", prob=(0.05, 0.95)), arviz.mcse(data)
    close(np.ravel(measure_mixing(draws[..., None])), [float(each["x"]) for each in expected])


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    ratios = stats.genpareto.ppf((np.arange(4000) + 0.5) / 4000, shape)
    assert pareto_k(np.log(ratios), 1e-12) == pytest.approx(shape, abs=0.04)  # its prior pulls 5% of the way to 0.5


def test_a_pickle_keeps_the_draws_and_not_the_data(posterior):
    copy = pickle.loads(pickle.dumps(posterior))
    assert copy.summary() == posterior.summary()
    with pytest.raises(jp.InputError, match="pass data"):
        copy.predict()
    new = {"X": np.ones((2, 2))}
    close(copy.predict(new), posterior.predict(new), 0)


def test_formulas_code_new_rows_as_they_did_the_sampled_ones():
    frame = labelled()["X"].assign(cured=labelled()["y"], when=pd.Timestamp(0), ward=["a", "b"] * 30 + ["a"])
    model = models.logistic_regression("cured ~ center(age) + ward", prior=priors.Normal(2.0))
    posterior = jp.sample(model, frame, missing="drop", method="laplace")
    assert list(posterior.to_frame().index)[:2] == ["w[center(age)]", "w[ward[T.b]]"]
    new = frame.iloc[[3, 5]]
    close(posterior.predict(new.drop(columns="cured")), posterior.predict()[..., [2, 4]])
    close(pickle.loads(pickle.dumps(posterior)).log_likelihood(new), posterior.log_likelihood()[..., [2, 4]])
    for data, rows in ((None, 60), (new.drop(columns="cured"), 2)):
        drawn = posterior.simulate(data, thin=50)["cured"]
        assert drawn.shape == (4, 20, rows) and set(drawn.ravel()) == {"no", "yes"}


def test_new_data_compile_nothing_and_a_seed_fixes_the_draws(posterior, monkeypatch):
    with compilations() as seen:
        other = jp.sample(MODEL, labelled(1), missing="drop", fixed={"scale": 1.0}, seed=1, draws=700, chains=2)
    assert not seen and other.draws["b"].shape == (2, 700)
    assert not jax.config.jax_enable_x64
    monkeypatch.setattr(runtime, "core_count", lambda: 1)
    monkeypatch.setattr(nuts, "_CALL_SECONDS", 0.001)
    close(jp.sample(MODEL, labelled(), missing="drop").values, posterior.values, 0)
    assert len(np.unique(posterior.draws["b"][:, 0])) == 4


def test_short_chains_warn_once():
    with pytest.warns(jp.FitWarning, match="R-hat is above 1.01.*effective sample size is below 400") as caught:
        short = jp.sample(MODEL, labelled(), missing="drop", draws=10, warmup=0)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert "not reliable" in short.summary()


def test_progress_counts_draws_and_an_interrupt_stops_the_chains(monkeypatch):
    counts = []

    def interrupt(self, done):
        counts.append(done)
        if done > 800:  # past the warmup
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jp.sample(MODEL, labelled(), missing="drop", draws=10**6, warmup=200)
    assert counts == sorted(counts) and counts[-1] < 10**6
    calls = []
    monkeypatch.setattr(Progress, "update", lambda self, done: calls.append(done))
    jp.sample(MODEL, labelled(), missing="drop", warmup=200)
    assert calls[-1] == 4 * 1200


def test_a_funnel_is_not_seeded_and_its_divergences_warn():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["theta"], 10.0),
        {"theta": jp.real(8), "tau": jp.positive()},
        lambda p: logpdf.normal(p["theta"], 0.0, p["tau"]).sum() + logpdf.gamma(p["tau"], 0.3, 0.1),
    )
    data = {"y": np.linspace(-10, 10, 8)}
    with pytest.warns(jp.FitWarning, match="transitions diverged"):
        funnel = jp.sample(model, data, warmup=300, target_acceptance=0.6, max_tree_depth=6)
    assert "Hessian" not in funnel.description
    assert funnel.divergences == funnel.stats["diverging"].sum() > 0
    with pytest.raises(jp.InputError, match="needs a smooth mode"):
        jp.sample(model, data, method="laplace")


def test_separate_modes_warn_unless_one_is_chosen():
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], p["root"] ** 2, 0.1), {"root": jp.real()})
    with pytest.warns(jp.FitWarning, match="at least 2 modes, which differ most in root.*R-hat"):
        jp.sample(model, Y, draws=200)
    with pytest.warns(jp.FitWarning, match="at least 2 modes"):
        jp.sample(model, Y, method="laplace")
    assert jp.sample(model, Y, init={"root": -1.0}).mean["root"] == pytest.approx(-np.sqrt(3), abs=0.01)


@pytest.mark.parametrize(
    ("x", "y", "named"),
    [
        ([[-2, 1], [-1, 0], [-1, 2], [1, 1], [2, 0], [3, 3]], [0, 0, 0, 1, 1, 1], r"w\[0\]"),  # separated
        ([[0, 1], [0, 2], [0, 3], [0, 4], [1, 1], [1, 3]], [0, 1, 1, 0, 1, 1], r"w\[0\],"),  # in one category
        ([[1, 2], [2, 4], [3, 6], [4, 8], [5, 10], [6, 12]], [0, 1, 0, 1, 1, 0], r"w\[0\], w\[1\],"),  # collinear
    ],
)
def test_an_improper_posterior_with_no_mode_is_refused(x, y, named):
    with pytest.raises(jp.InputError, match=f"improper: its density does not fall off in {named}"):
        jp.sample(models.logistic_regression(), {"X": np.array(x, float), "y": y}, method="laplace")


def test_an_improper_posterior_with_a_local_mode_warns():
    model = jp.Model(lambda p, d: logpdf.student_t(d["y"], p["df"]), {"df": jp.positive()})
    with pytest.warns(jp.FitWarning, match="improper: its density does not fall off in df"):
        jp.sample(model, {"y": stats.t.ppf(np.linspace(0.005, 0.995, 100), 3)}, method="laplace")


def test_a_start_with_no_density_is_mended_or_refused():
    model = jp.Model(lambda p, d: logpdf.log_normal(p["top"] - d["y"], 0.0, 0.1), {"top": jp.real()})
    data = {"y": np.full(50, 5.0)}
    assert jp.sample(model, data, method="laplace").mean["top"] == pytest.approx(6, abs=0.02)
    with pytest.raises(jp.InputError, match="cannot start, because the log-likelihood is -inf in row 0"):
        jp.sample(model, data, method="laplace", init={"top": 1.0})


def test_a_likelihood_with_a_while_loop_and_a_sum():
    def rows(p, d):
        doubled = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, 2 * c[1]), (0, p["half"]))[1]
        return logpdf.normal(d["y"], doubled).sum()

    posterior = jp.sample(jp.Model(rows, {"half": jp.real()}), Y)
    assert abs(posterior.mean["half"] - 1.5) < 4 * posterior.mcse["half"]
    close(posterior.log_likelihood(), stats.norm.logpdf(Y["y"], 2 * posterior.draws["half"][..., None]))


def test_pointwise_values_are_weighted_and_a_total_has_none():
    posterior = jp.sample(normal_mean(), Y, weights=[2, 0, 1], method="laplace")
    rows = stats.norm.logpdf(Y["y"], posterior.draws["mean"][..., None])
    close(posterior.log_likelihood(), rows[..., [0, 2]] * [2, 1])
    close(posterior.log_likelihood(Y), rows)
    total = jp.Model(lambda p, d: -((d["y"].mean() - p["mean"]) ** 2), {"mean": jp.real()})
    posterior = jp.sample(total, Y, method="laplace")
    assert not hasattr(posterior.to_arviz(), "log_likelihood")
    with pytest.raises(jp.InputError, match="returns a total"):
        posterior.log_likelihood()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "hmc"}, "method must be one of"),
        ({"draws": 2}, "draws must be a whole number of at least 4"),
        ({"chains": 0}, "chains must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"target_acceptance": 95}, "between 0 and 1"),
        ({"max_tree_depth": 64}, "at most 20"),
        ({"family": "mean-field"}, 'family is an option of method="vi"'),
        ({"method": "vi", "warmup": 10}, 'warmup is an option of method="nuts"'),
        ({"priors": {"maen": jnp.sin}}, "Did you mean 'mean'"),
        ({"priors": {"mean": priors.Normal()}}, "priors must map names to functions"),
        ({"fixed": {"mean": 1.0}}, "nothing to sample"),
        ({"by": [0, 0, 1]}, "neither by= nor batched"),
        ({"data": {"y": jp.batched(np.ones((2, 3)))}}, "neither by= nor batched"),
        ({"data": {"y": [1.0, np.nan]}}, "row 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(jp.InputError, match=message):
        jp.sample(normal_mean(), **{"data": Y, **arguments})


def test_an_index_out_of_range_is_refused():
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], p["u"][d["group"]]), {"u": jp.real(2)})
    with pytest.raises(jp.InputError, match="group"):
        jp.sample(model, {**Y, "group": np.array([0, 1, 2])})


def test_importing_the_package_does_not_import_blackjax():
    code = "import sys, jaxprob; sys.exit('blackjax' in sys.modules or 'scipy.stats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
