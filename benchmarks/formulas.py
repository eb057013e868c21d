"""A fit from a frame through a formula, and the cost of importing the package."""

import subprocess
import sys

import numpy as np

from benchmarks.harness import Timed, Workload

NUMBERS = [f"x{i}" for i in range(6)]
FORMULA = f"y ~ {' + '.join(NUMBERS)} + np.log(income) + region + sex * x0"


def survey(scale, seed):
    import pandas as pd

    random, rows = np.random.default_rng(seed), int(1e6 * scale)
    frame = pd.DataFrame(random.standard_normal((rows, len(NUMBERS))), columns=NUMBERS)
    frame["income"], frame["sex"] = random.lognormal(10, 1, rows), random.choice(["female", "male"], rows)
    frame["region"] = random.choice([f"region {i}" for i in range(10)], rows)
    predictor = frame.x0 - frame.x1 / 2 + (frame.sex == "male") + np.log(frame.income) / 5 - 2
    return {"frame": frame.assign(y=1 * (random.logistic(size=rows) < predictor))}


def ours(model):
    def contestant(data):
        import jaxprob as jp

        def call():
            fit = jp.mle_estimate(getattr(jp.models, model)(FORMULA), data["frame"])
            return fit.log_likelihood, fit.stderr

        return call

    return contestant


def statsmodels(model, **options):
    def contestant(data):
        import statsmodels.formula.api as smf

        def call():
            fit = getattr(smf, model)(FORMULA, data["frame"]).fit(**options)
            return fit.llf, fit.bse

        return call

    return contestant


def importing(module):
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return lambda data: lambda: Timed(float(subprocess.check_output([sys.executable, "-c", code])), None)


WORKLOADS = {
    "formula": Workload(
        "logistic regression from a frame and a formula, 1e6 rows, two text factors, 19 columns",
        "2x",
        survey,
        lambda data, answer: -answer[0],
        {"jaxprob": ours("logistic_regression"), "statsmodels logit": statsmodels("logit", disp=False)},
    ),
    "formula-linear": Workload(
        "linear regression from the same frame and formula",
        "2x",
        survey,
        lambda data, answer: -answer[0],
        {"jaxprob": ours("linear_regression"), "statsmodels ols": statsmodels("ols")},
    ),
    "import": Workload(
        "importing the package in a new process",
        "0.87x, which is 1.15 times as long as JAX alone",
        lambda scale, seed: {},
        lambda data, _: 0.0,
        {"jaxprob": importing("jaxprob"), "jax": importing("jax")},
    ),
}
