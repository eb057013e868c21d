"""Each feature and interface beside its usual peer, on 1e5 rows and 10 columns: --scale 0.002 and 10 give 200 and 1e6.

An answer is a log-likelihood, or 0 where the feature has none.
"""

import json
import subprocess
import sys
import warnings

import numpy as np

from benchmarks import data as simulated
from benchmarks.harness import Workload
from benchmarks.large_data import scratch
from benchmarks.single_fits import logistic_by_hand, logistic_loss, with_ones

COLUMNS = [f"x{j}" for j in range(10)]
FORMULA = "y ~ " + " + ".join(COLUMNS)
SCRIPT = f"""
import sys, pandas, statsmodels.formula.api as smf
fit = smf.logit({FORMULA!r}, pandas.read_csv(sys.argv[1])).fit(disp=0); fit.summary(); print(fit.llf)
"""


def outcomes(draw):
    def data(scale, seed):
        x, predictor, random = simulated.features(1e5 * scale, len(COLUMNS), seed, raw=False)
        return {"X": x, "y": draw(predictor, random), "firm": np.arange(len(x)) // 10}

    return data


BINARY = outcomes(lambda mean, random: 1.0 * (random.logistic(size=len(mean)) < mean))
NORMAL = outcomes(lambda mean, random: random.normal(mean))
COUNTS = outcomes(lambda mean, random: 1.0 * random.negative_binomial(3, 3 / (3 + np.exp(1 + mean / 2))))
CLASSES = outcomes(lambda mean, random: np.argmax(np.outer(mean, [0, 1, -1]) + random.gumbel(size=(len(mean), 3)), 1))


def to_frame(data):
    import pandas

    return pandas.DataFrame(data["X"], columns=COLUMNS).assign(y=data["y"])


def ours(name, then=lambda fit, data: fit.stderr, **options):
    def contestant(data):
        import jaxprob as jp

        model = logistic_by_hand(jp, data) if name == "by hand" else getattr(jp.models, name)()
        return lambda: (fit := jp.mle_estimate(model, data, **options), then(fit, data))[0].log_likelihood

    return contestant


def theirs(name, then=lambda fit, x: fit.bse, **options):
    def contestant(data):
        import statsmodels.api as sm

        chosen = options | ({"cov_kwds": {"groups": data["firm"]}} if "cov_type" in options else {})

        def call():
            with warnings.catch_warnings(action="ignore"):
                fit = getattr(sm, name)(data["y"], x := with_ones(data["X"]), hasconst=True).fit(disp=0, **chosen)
            return (then(fit, x), fit.llf)[1]

        return call

    return contestant


def our_formula(data):
    import jaxprob as jp

    frame, model = to_frame(data), jp.models.logistic_regression(FORMULA)
    return lambda: jp.mle_estimate(model, frame).log_likelihood


def their_formula(data):
    import statsmodels.formula.api as smf

    frame = to_frame(data)
    return lambda: smf.logit(FORMULA, frame).fit(disp=0).llf


def classifier(is_ours):
    def contestant(data):
        from sklearn.linear_model import LogisticRegression

        import jaxprob.sklearn

        estimator = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-6)
        estimator = jaxprob.sklearn.Classifier(jaxprob.models.logistic_regression()) if is_ours else estimator
        return lambda: np.append(estimator.fit(data["X"], data["y"]).coef_, estimator.intercept_)

    return contestant


def command(is_ours):
    def contestant(data):
        to_frame(data).to_csv(path := scratch() / "data.csv", index=False)
        ours = ["-m", "jaxprob", "fit", path, "--model", "logistic_regression", "--formula", FORMULA, "--json"]

        def call():
            printed = json.loads(
                subprocess.check_output([sys.executable, *(ours if is_ours else ["-c", SCRIPT, path])])
            )
            return printed["log_likelihood"] if is_ours else printed

        return call

    return contestant


def our_lasso(data):
    import jaxprob as jp

    model = jp.models.lasso(0.1 * len(data["y"]))
    return lambda: np.append((fit := jp.map_estimate(model, data, cov=None)).params["w"], fit.params["b"])


def their_lasso(data):
    from sklearn.linear_model import Lasso

    return lambda: np.append(
        (fit := Lasso(0.05, tol=1e-8, precompute=True).fit(data["X"], data["y"])).coef_, fit.intercept_
    )


def lasso_loss(data, x):
    return np.sum((data["y"] - with_ones(data["X"]) @ x) ** 2) / 2 + 0.05 * len(data["y"]) * abs(x[:-1]).sum()


def our_bootstrap(data):
    import jaxprob as jp

    return lambda: 0 * jp.bootstrap(jp.models.logistic_regression(), data, 100).confint()["b"][0]


def their_bootstrap(data):
    from statsmodels.api import Logit

    def call():
        x, random = with_ones(data["X"]), np.random.default_rng(0)
        start = Logit(data["y"], x).fit(disp=0).params
        for rows in (random.integers(0, len(x), len(x)) for _ in range(100)):
            Logit(data["y"][rows], x[rows], check_rank=False, hasconst=True).fit(start, disp=0)
        return 0

    return call


def row(title, data, contestants, loss=lambda data, answer: -float(answer)):
    return Workload(title, "2x", data, loss, contestants)


WORKLOADS = {
    "logistic": row(
        "logistic regression",
        BINARY,
        {
            "jaxprob, by hand": ours("by hand"),
            "jaxprob, built in": ours("logistic_regression"),
            "statsmodels": theirs("Logit"),
        },
    ),
    "frame": row("the same from a formula", BINARY, {"jaxprob": our_formula, "statsmodels": their_formula}),
    "estimator": row(
        "the same as a scikit-learn estimator",
        BINARY,
        {"jaxprob": classifier(True), "scikit-learn": classifier(False)},
        logistic_loss,
    ),
    "command": row(
        "the same from a CSV file, as a command",
        BINARY,
        {"jaxprob": command(True), "pandas and statsmodels": command(False)},
    ),
    "linear": row("linear regression", NORMAL, {"jaxprob": ours("linear_regression"), "statsmodels": theirs("OLS")}),
    "poisson": row(
        "Poisson regression", COUNTS, {"jaxprob": ours("poisson_regression"), "statsmodels": theirs("Poisson")}
    ),
    "overdispersed": row(
        "negative binomial regression",
        COUNTS,
        {"jaxprob": ours("negative_binomial_regression"), "statsmodels": theirs("NegativeBinomial", maxiter=200)},
    ),
    "softmax": row(
        "softmax regression", CLASSES, {"jaxprob": ours("softmax_regression"), "statsmodels": theirs("MNLogit")}
    ),
    "clusters": row(
        "logistic regression with clustered errors",
        BINARY,
        {"jaxprob": ours("logistic_regression", cluster="firm"), "statsmodels": theirs("Logit", cov_type="cluster")},
    ),
    "intervals": row(
        "logistic regression, then an interval for each row",
        BINARY,
        {
            "jaxprob": ours("logistic_regression", lambda fit, data: fit.predict_interval(data)),
            "statsmodels": theirs("Logit", lambda fit, x: fit.get_prediction(x).conf_int()),
        },
    ),
    "lasso": row("one lasso fit", NORMAL, {"jaxprob": our_lasso, "scikit-learn": their_lasso}, lasso_loss),
    "bootstrap": row(
        "100 bootstrap replicates", BINARY, {"jaxprob": our_bootstrap, "statsmodels loop": their_bootstrap}
    ),
}
