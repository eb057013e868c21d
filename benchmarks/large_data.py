"""S16, memory maps and Parquet. Every answer is a flat vector, with the intercept after the coefficients."""

import atexit
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import expit

from benchmarks import data as simulated
from benchmarks.harness import Workload
from benchmarks.single_fits import logistic_by_hand, logistic_loss, ours


def sparse_data(rows, columns, share, seed):
    random = np.random.default_rng(seed)
    x = sparse.random_array((int(rows), columns), density=share, rng=random, format="csr")
    predictor = x @ random.normal(0, (3 / (share * columns)) ** 0.5, columns)
    return {"X": x, "y": (random.random(int(rows)) < expit(predictor)).astype(float)}


def with_prior(jp, data):
    model = logistic_by_hand(jp, data)
    return jp.Model(model.log_likelihood, model.params, lambda params: jp.logpdf.normal(params["w"]))


def with_sklearn(solver, tol):
    def contestant(data):
        from sklearn.linear_model import LogisticRegression

        def call():
            with warnings.catch_warnings(action="ignore"):
                fit = LogisticRegression(solver=solver, tol=tol, max_iter=5000).fit(data["X"], data["y"])
            return np.append(fit.coef_, fit.intercept_)

        return call

    return contestant


def scratch():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


def mapped(data):
    np.save(path := scratch() / "X.npy", data["X"])
    return ours(logistic_by_hand, "w", "b")(data | {"X": np.load(path, mmap_mode="r")})


def parquet_files(scale, seed):
    """Forty files of 500,000 rows and 50 columns of float64, which do not compress. The loss is that of the first."""
    import pyarrow.parquet

    folder, first = scratch(), simulated.logistic(5e5, 50, seed, raw=True)
    for i in range(round(40 * scale)):
        noise = np.random.default_rng([seed, i])
        columns = {f"x{j}": x + noise.normal(0, x.std() / 10, len(x)) for j, x in enumerate(first["X"].T)}
        pyarrow.parquet.write_table(
            pyarrow.table(columns | {"y": first["y"]}), folder / f"{i}.parquet", use_dictionary=False
        )
    return {"folder": folder, "X": first["X"][:1000].copy(), "y": first["y"][:1000].copy()}


def streamed(data):
    formula = "y ~ " + " + ".join(f"x{j}" for j in range(50))
    return ours(lambda jp, _: jp.models.logistic_regression(formula), "w", "b")(data["folder"])


WORKLOADS = {
    "S16": Workload(
        "sparse logistic, 2e5 x 20,000, 0.2% filled, Normal prior",
        "1x",
        lambda scale, seed: sparse_data(2e5 * scale, 20_000, 0.002, seed),
        lambda data, x: logistic_loss(data, x) + x[:-1] @ x[:-1] / 2,
        {
            "jaxprob, built in": ours(
                lambda jp, _: jp.models.logistic_regression(prior=jp.priors.Normal()), "w", "b", driver="map_estimate"
            ),
            "jaxprob, by hand": ours(with_prior, "w", "b", driver="map_estimate"),
            **{
                f"scikit-learn {solver}, tol {tol:g}": with_sklearn(solver, tol)
                for solver in ("newton-cg", "lbfgs")
                for tol in (1e-7, 1e-8)
            },
        },
    ),
    "mapped": Workload(
        "logistic, 1e6 x 50, with standard errors, from a memory map whose file is cached",
        "at most 1.3 times the time in memory (a ratio of 0.77)",
        lambda scale, seed: simulated.logistic(1e6 * scale, 50, seed, raw=True),
        logistic_loss,
        {"jaxprob, memory map": mapped, "the same in memory": ours(logistic_by_hand, "w", "b")},
    ),
}
# Run only when named, since it writes 8 GB to the temporary folder.
DISK_WORKLOADS = {
    "parquet": Workload(
        "logistic, 2e7 x 50, with standard errors, from 8 GB of Parquet",
        "under 1.5 GB of resident memory",
        parquet_files,
        logistic_loss,
        {"jaxprob, formula": streamed},
    )
}
