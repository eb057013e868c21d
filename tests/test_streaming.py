"""Parquet files and memory maps, read in parts, give the answer of the same rows in memory."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest
from common import close, flat, logistic, logistic_data, same_fit

import jaxprob as jp
from jaxprob import logpdf, models, priors, solvers

ROWS = 3001


def make_table():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(50, 10, ROWS), "z": random.random(ROWS), "n": np.arange(ROWS) % 3})
    table["site"] = pd.Categorical(np.array(["b", "c", "a"])[np.arange(ROWS) * 3 // ROWS], ["c", "b", "a"])
    table["firm"] = [f"f{i % 97}" for i in range(ROWS)]
    table["sick"] = np.where(random.logistic(size=ROWS) < table.x / 10 - 5 + table.z, "yes", "no")
    table["note"] = None
    return table.sort_values("sick", ignore_index=True)


TABLE = make_table()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that these files are read in many parts, and again at each pass."""
    monkeypatch.setattr("jaxprob.data.source._MOST_PART_ROWS", 512)
    monkeypatch.setattr("jaxprob.fitting.streaming.KEPT_ELEMENTS", 0)


def write(folder, table):
    for i, rows in enumerate((slice(1000), slice(1000, 1001), slice(1001, None))):
        table[rows].to_parquet(folder / f"{i}.parquet", row_group_size=700, index=False)
    return folder


PLAIN = models.logistic_regression("sick ~ x + z + site")
CASES = {
    "newton": (PLAIN, {}),
    "weights and clusters": (PLAIN, {"weights": "n", "cluster": "firm"}),
    "sampling weights": (PLAIN, {"sampling_weights": 1 + TABLE.z.to_numpy()}),
    "lbfgs": (PLAIN, {"solver": solvers.LBFGS()}),
    "sgd": (PLAIN, {"solver": solvers.SGD(1e-4, 8, tol=None, max_steps=200), "weights": "n"}),
    "lasso": (models.logistic_regression("sick ~ x + z + site", prior=priors.Laplace(0.03), standardize=True), {}),
    "transforms": (models.linear_regression("z ~ scale(x) + bs(x * n, df=4) + log(x - n)"), {"weights": "n"}),
    "computed levels": (models.linear_regression("z ~ C(np.floor(x / 20)) + C(n * (z > 0.5))"), {}),
    "sparse": (models.linear_regression("x ~ z + firm:site"), {}),
    "by hand": (
        jp.Model(
            lambda p, data: logpdf.normal(data["x"], p["means"][data["n"]], data["sd"]),
            lambda data: {"means": jp.real(data["n"].max() + 1)},
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_in_memory(name, tmp_path):
    model, options = CASES[name]
    files, table = write(tmp_path, TABLE), TABLE
    if name == "by hand":
        files, table = {**jp.parquet(files), "sd": 10.0}, {**table, "sd": 10.0}
    same_fit(*(jp.map_estimate(model, data, **options) for data in (files, table)))


def test_what_is_built_on_a_fit(tmp_path):
    files, model = write(tmp_path, TABLE), CASES["lasso"][0]
    fit, expected = jp.mle_estimate(PLAIN, str(files)), jp.mle_estimate(PLAIN, TABLE)
    close(fit.predict(files), expected.predict(TABLE))
    close(*(one.confint(method="profile", names="b")["b"] for one in (fit, expected)), 1e-6)
    assert jp.lr_test(jp.mle_estimate(PLAIN, files, fixed={"w[z]": 0}), fit).df == 1
    close(*(flat(jp.path(model, data, "scale", [0.01, 0.1]).params) for data in (files, TABLE)), 1e-6)
    close(*(jp.mle_estimate(PLAIN, data, by="n").params["w"] for data in (files, TABLE)))


def test_matrices_and_partitions(tmp_path):
    data = logistic_data(ROWS, 3)
    columns = dict(zip("uvw", data["X"].T, strict=True)) | {"y": data["y"], "half": np.arange(ROWS) % 2}
    table = pyarrow.table(columns | {"X": pyarrow.FixedSizeListArray.from_arrays(data["X"].ravel(), 3)})
    pyarrow.parquet.write_to_dataset(table, tmp_path, ["half"])
    expected = jp.mle_estimate(logistic(3), data, weights=1 + columns["half"] * 0)
    same_fit(jp.mle_estimate(logistic(3), pyarrow.dataset.dataset(tmp_path)), expected)
    files = jp.parquet(tmp_path)
    fit = jp.mle_estimate(logistic(3), {"X": files[["u", "v", "w"]], "y": files["y"], "k": files["half"]}, weights="k")
    assert fit.labels == ["w[u]", "w[v]", "w[w]", "b"]
    close(flat(fit.stderr), flat(jp.mle_estimate(logistic(3), data, weights=columns["half"]).stderr))


def test_a_memory_map_larger_than_memory(tmp_path, monkeypatch):
    data = logistic_data(40_000, 20, raw=True)
    np.save(tmp_path / "X.npy", data["X"])
    monkeypatch.setattr("jaxprob.data.source.memory_bytes", lambda: 1e6)
    monkeypatch.setattr("jaxprob.data.source._MOST_PART_ROWS", 2**13)
    mapped = data | {"X": np.load(tmp_path / "X.npy", mmap_mode="r")}
    same_fit(jp.mle_estimate(logistic(20), mapped), jp.mle_estimate(logistic(20), data))


def test_types_as_they_were_written(tmp_path):
    table = TABLE[TABLE.z > 0.5][["x", "z"]].assign(k=TABLE.n.astype("category"), count=TABLE.n)
    table = table.assign(count=np.where(np.arange(len(table)) < 99, table["count"], table["count"] ** 0.5))
    table[:99].astype({"count": "int8"}).to_parquet(tmp_path / "0.parquet", index=True)
    table[99:].to_parquet(tmp_path / "1.parquet", index=True)
    pd.DataFrame().to_parquet(tmp_path / "2.parquet")
    model = models.linear_regression("z ~ .")
    same_fit(jp.mle_estimate(model, tmp_path, progress=True), jp.mle_estimate(model, table))
    table[:99].astype({"count": bool}).to_parquet(tmp_path / "0.parquet", index=True)
    with pytest.raises(jp.InputError, match="count has incompatible types"):
        jp.mle_estimate(model, tmp_path)


def test_missing_rows(tmp_path):
    table = TABLE.copy()
    table.loc[[5, 1000, 2999], "x"], table.loc[2000, "sick"] = np.nan, None
    with pytest.raises(jp.InputError, match=r"'x' is missing \(NaN\) in row 5\."):
        jp.mle_estimate(PLAIN, write(tmp_path, table))
    fit = jp.mle_estimate(PLAIN, tmp_path, missing="drop")
    assert fit.dropped.tolist() == [5, 1000, 2000, 2999]
    same_fit(fit, jp.mle_estimate(PLAIN, table, missing="drop"))


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (models.poisson_regression("n ~ x"), {"n": 2.5}, r"data\['y'\] is 2.5 in row 2345"),
        (PLAIN, {"z": np.inf}, "z is inf in row 2345"),
        (models.logistic_regression("sick ~ log(x)"), {"x": -1}, r"log\(x\) is nan in row 2345"),
        (PLAIN, {"sick": "maybe"}, "must have 2 classes"),
        (jp.Model(lambda p, d: -((d["x"] - p["m"][d["n"].astype(int)]) ** 2), {"m": jp.real(3)}), {"n": 3}, "row 2345"),
        (jp.Model(lambda p, d: -((jnp.cumsum(d["x"]) - p["m"]) ** 2), {"m": 0.0}), {}, "depend on each other.*cumsum"),
        (models.logistic_regression("sick ~ x", prior=priors.Jeffreys()), {}, "reads all rows at once"),
        (logistic(), {}, r"reads data\['y'\], which is not there"),
    ],
)
def test_bad_data(model, change, message, tmp_path):
    table = TABLE.astype({"n": float})
    for name, value in change.items():
        table.loc[2345, name] = value
    with pytest.raises(jp.InputError, match=message):
        jp.map_estimate(model, write(tmp_path, table))


def test_bad_files_and_limits(tmp_path, monkeypatch):
    with pytest.raises(jp.InputError, match="there is none at"):
        jp.mle_estimate(PLAIN, tmp_path / "nothing.parquet")
    with pytest.raises(jp.InputError, match="no full-batch steps"):
        jp.mle_estimate(PLAIN, write(tmp_path, TABLE), solver=solvers.GD())
    monkeypatch.setattr("jaxprob.data.memory.memory_bytes", lambda: 1e4)
    with pytest.raises(jp.InputError, match="which this call needs in memory"):
        jp.bootstrap(PLAIN, tmp_path)
    (tmp_path / "2.parquet").write_bytes((tmp_path / "2.parquet").read_bytes()[:-9])
    with pytest.raises(jp.InputError, match="cannot be read as Parquet"):
        jp.mle_estimate(PLAIN, tmp_path)
