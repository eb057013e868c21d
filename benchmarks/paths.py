"""S7 to S10: lasso paths. An answer is a row of coefficients, then the intercept, for each of 100 penalties."""

import numpy as np
from scipy.special import expit, log_ndtr, ndtr

from benchmarks import data as simulated
from benchmarks.harness import Timed, Workload
from benchmarks.r_peers import run_r

ROW_LOSSES = {
    "gaussian": lambda predictor, y: (y - predictor) ** 2 / 2,
    "binomial": lambda predictor, y: np.logaddexp(0, predictor) - y * predictor,
    "probit": lambda predictor, y: -log_ndtr((2 * y - 1) * predictor),
}


def sparse_data(n, d, family, seed):
    """One coefficient in twenty is not zero. `penalties` are against the summed loss."""
    x, _, random = simulated.features(n, d, seed, raw=False)
    count = min(d, len(x)) // 20
    predictor = x[:, random.permutation(d)[:count]] @ random.standard_normal(count) * 2 / np.sqrt(count)
    chance = {"binomial": expit, "probit": ndtr}.get(family)
    y = (
        predictor + random.standard_normal(len(x))
        if chance is None
        else 1.0 * (random.random(len(x)) < chance(predictor))
    )
    largest = abs(x.T @ (y - y.mean())).max() * (1.6 if family == "probit" else 1)
    return {"X": x, "y": y, "penalties": largest * np.geomspace(1, 1e-2 if d > len(x) else 1e-3, 100)}


def objectives(family):
    def loss(data, answers):
        predictors = data["X"] @ answers[:, :-1].T + answers[:, -1]
        losses = ROW_LOSSES[family](predictors, data["y"][:, None]).sum(axis=0)
        return np.log(losses + data["penalties"] * abs(answers[:, :-1]).sum(axis=1)).tolist()

    return loss


def ours(family):
    def contestant(data):
        import jaxprob as jp

        model, over, values = jp.models.lasso(), "lam", 2 * data["penalties"]
        if family != "gaussian":
            model, over, values = (
                jp.models.logistic_regression(prior=jp.priors.Laplace()),
                "scale",
                1 / data["penalties"],
            )
        if family == "probit":
            model = jp.Model(
                lambda p, d: jp.logpdf.normal_logcdf((2 * d["y"] - 1) * (d["X"] @ p["w"] + p["b"])),
                {"w": jp.real(data["X"].shape[1]), "b": jp.real()},
                lambda p: jp.logpdf.laplace(p["w"], 0.0, p["scale"]),
                {"scale": jp.positive()},
            )

        def call():
            fit = jp.path(model, data, over, values)
            return np.column_stack([fit.params["w"], fit.params["b"]])

        return call

    return contestant


def with_sklearn(data):
    from sklearn.linear_model import lasso_path

    def call():
        centre, middle = data["X"].mean(axis=0), data["y"].mean()
        w = lasso_path(data["X"] - centre, data["y"] - middle, alphas=data["penalties"] / len(data["y"]), tol=1e-5)[1].T
        return np.column_stack([w, middle - w @ centre])

    return call


GLMNET = """
suppressMessages(library(glmnet)); glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-8)
n <- as.integer(a[2]); d <- as.integer(a[3])
x <- matrix(read("X"), n, d, byrow = TRUE); y <- read("y"); penalties <- read("penalties") / n
family <- if (a[4] == "probit") binomial("probit") else a[4]
thresh <- as.double(a[5])
seconds <- system.time(fit <- glmnet(x, y, family, lambda = penalties, standardize = FALSE, thresh = thresh))[[3]]
answer(seconds, rbind(as.matrix(fit$beta), fit$a0))
"""


def with_glmnet(family, threshold):
    def contestant(data):
        def call():
            seconds, answer = run_r(GLMNET, data, *data["X"].shape, family, threshold)
            return Timed(seconds, answer.reshape(100, -1))

        return call

    return contestant


def workload(title, target, n, d, family):
    # The loosest that are accurate enough, with or without a narrow miss.
    thresholds = (1e-10, 1e-11) if d > n else (1e-8, 1e-9)
    peers = {f"glmnet, thresh {threshold:g}": with_glmnet(family, threshold) for threshold in thresholds}
    return Workload(
        f"{title}, 100 values, {n:,} x {d:,}",
        target,
        lambda scale, seed: sparse_data(n * scale, d, family, seed),
        objectives(family),
        {"jaxprob": ours(family), **({"scikit-learn": with_sklearn} if family == "gaussian" else {}), **peers},
        tolerance=1e-6,
        notes=["The loss is relative, at the worst value."],
    )


WORKLOADS = {
    "S7": workload("lasso path", "0.8x", 20_000, 500, "gaussian"),
    "S8": workload("logistic lasso path", "2x", 20_000, 500, "binomial"),
    "S9a": workload("lasso path", "1x", 500, 5000, "gaussian"),
    "S9b": workload("logistic lasso path", "1x", 500, 5000, "binomial"),
    "S10a": workload("hand-written probit lasso path", "3x", 20_000, 500, "probit"),
    "S10b": workload("hand-written probit lasso path", "3x", 500, 5000, "probit"),
}
