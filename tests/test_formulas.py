"""Frames and formulas, against formulaic's own matrices, statsmodels, and the same models on plain arrays."""

import dataclasses
import subprocess
import sys

import formulaic
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from common import T8, T8_SLOPE, close, flat
from reference import published
from scipy import sparse

import jaxprob as jp
from jaxprob import logpdf
from jaxprob.model import open_table
from jaxprob.models import linear_regression, logistic_regression, poisson_regression


def make_frame(n=60):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=n), "z": random.uniform(1, 2, n), "id": np.arange(n) // 6 + 300})
    frame = frame.assign(g=np.resize(["b", "a", "c"], n), h=random.choice(["u", "v"], n), k=random.integers(1, 4, n))
    return frame.assign(out=frame.x + (frame.g == "b") + random.normal(size=n), count=random.poisson(frame.z * 2))


FRAME = make_frame()
MODEL = linear_regression("out ~ x + g")


def arrays(frame):
    return {"X": np.column_stack([frame.x, frame.g == "b", frame.g == "c"]), "y": frame.out.to_numpy()}


def build(formula, data, **options):
    """The matrix of one formula, and its coding."""
    table = open_table(jp.Model(print, {}, formulas={"X": formula}, **options), data)
    coding = table.formulas.learnt("X")
    return coding.build(data)["X"], coding


def same_fit(fit, other):
    close(fit.elements.values, other.elements.values)
    close(fit.elements.stderr, other.elements.stderr, 1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "~ x * g * h",
        "~ 0 + g:h + x:g",
        "~ g / x + C(k) - 1",
        "~ (x + z + h) ** 2 + np.log(z) + I(x ** 2) + {x * z}",
        "~ C(g, Sum) * C(k, contr.helmert) + C(h, Treatment('v'))",
        "~ C(k, Poly) + C(g, levels=['c', 'b', 'a'])",
        "~ bs(x, df=5):h + poly(z, 2) + scale(k) + center(log(z))",
        "~ bs(x, df=5, include_intercept=True) + cr(z, df=3, constraints='center')",
    ],
)
def test_matrices_are_formulaics_on_any_rows(formula):
    expected = formulaic.model_matrix(formula, FRAME)
    for data in (FRAME, pl.from_pandas(FRAME), FRAME.convert_dtypes(), FRAME.to_dict("list")):
        matrix, coding = build(formula, data)
        assert coding.column_names("X") == list(expected.columns)
        close(matrix, expected, 1e-12)
    close(coding.build(pl.from_pandas(FRAME[coding.columns()][7:8]))["X"], expected[7:8], 1e-12)


def test_many_levels_are_sparse():
    frame = make_frame(900).assign(firm=np.arange(900) % 150)
    formula = "~ x * C(firm) + g:h + poly(z, 2):g"
    matrix, coding = build(formula, frame)
    assert sparse.issparse(matrix) and matrix.format == "csr"
    close(matrix.toarray(), formulaic.model_matrix(formula, frame), 1e-12)
    close(coding.build(frame[5:9])["X"].toarray(), matrix[5:9].toarray())
    assert coding.columns() == ["x", "firm", "g", "h", "z"]


def test_categories_keep_their_order_and_lose_unused_levels():
    order = ["c", "unused", "a", "b"]
    polars = pl.from_pandas(FRAME)
    for data in (FRAME.astype({"g": pd.CategoricalDtype(order)}), polars.cast({"g": pl.Enum(order)})):
        assert build("~ g", data)[1].column_names("X") == ["Intercept", "g[T.a]", "g[T.b]"]
    assert build("~ g", polars.cast({"g": pl.Categorical}))[1].column_names("X") == ["Intercept", "g[T.b]", "g[T.c]"]


def test_names_dots_and_the_users_own_functions():
    frame, cut = FRAME[["x", "z"]].set_axis(["body mass", "Petal.Width"], axis=1), 1.5

    def twice(values):
        return 2 * values

    model = jp.Model(print, {}, formulas={"X": "~ 0 + twice(`body mass`) + I(Petal.Width > cut) + ."})
    close(open_table(model, frame)["X"], np.column_stack([twice(FRAME.x), FRAME.z > cut, FRAME.x, FRAME.z]))
    coding = build("~ 0 + I(x - x.mean())", FRAME)[1]
    close(coding.build(FRAME[:1])["X"], FRAME.x[0] - FRAME.x.mean())
    assert open_table(linear_regression("log(z) ~ ."), FRAME[["x", "z"]]).column_names("X") == ["x"]


def test_poisson_with_an_offset_matches_statsmodels():
    fit = jp.mle_estimate(poisson_regression("count ~ x + g + offset(log(z))"), FRAME)
    other = smf.poisson("count ~ x + g", FRAME, offset=np.log(FRAME.z)).fit(disp=False, tol=1e-12)
    assert fit.labels == ["w[x]", "w[g[T.b]]", "w[g[T.c]]", "b"]
    order = ["x", "g[T.b]", "g[T.c]", "Intercept"]
    close(flat(fit.params), other.params[order])
    close(flat(fit.stderr), other.bse[order], 1e-6)
    close(fit.predict(FRAME[["z", "g", "x"]]), other.predict(FRAME, offset=np.log(FRAME.z)))
    with pytest.raises(jp.InputError, match="reads 'z'"):
        fit.predict(FRAME[["g", "x"]])


def test_intercepts():
    means = FRAME.groupby("g").out.mean()
    for model in (linear_regression("out ~ g - 1"), linear_regression("out ~ g", intercept=False)):
        fit = jp.mle_estimate(model, FRAME.assign(offset=FRAME.x))  # a column of that name is no offset
        assert fit.labels == ["w[g[a]]", "w[g[b]]", "w[g[c]]", "sigma"]
        close(fit.params["w"], means)
    close(jp.mle_estimate(linear_regression("out ~ 1"), FRAME).params["b"], FRAME.out.mean())
    close(jp.map_estimate(jp.models.ridge(1e12, formula="out ~ x + g"), FRAME).params["b"], FRAME.out.mean())


def test_outcomes_of_any_type():
    text = np.array(["no", "yes"])[T8["y"]]
    for outcome in (text, pd.Categorical(text), T8["y"] == 1, pd.array(T8["y"] == 1), pd.array(T8["y"] + 1)):
        frame = pd.DataFrame({"x": T8["X"][:, 0], "ill": outcome})
        for data in (frame, pl.from_pandas(frame)):
            close(jp.mle_estimate(logistic_regression("ill ~ x"), data).params["w"], T8_SLOPE)


def test_predictions_use_the_stored_coding():
    fit = jp.mle_estimate(linear_regression("y ~ g"), pd.DataFrame({"g": list("aabb"), "y": [1.0, 2, 5, 7]}))
    close(fit.predict(pd.DataFrame({"g": ["b"]})), [6])
    with pytest.raises(jp.InputError, match="Column 'g' has the level 'c' in row 1"):
        fit.predict(pl.DataFrame({"g": ["b", "c"]}))
    with pytest.raises(jp.InputError, match=r"Column 'g' is missing \(NaN\) in row 0"):
        fit.predict({"g": [None, "a"]})


def test_dropped_rows_leave_ids_aligned():
    frame = pd.DataFrame({"x": [0, 1, None, 3, 4, 6], "y": [0.0, 2, 9, 2, 5, 5], "id": list("aabbcc"), "other": np.nan})
    fit = jp.mle_estimate(linear_regression("y ~ x"), frame, cluster="id", missing="drop")
    kept = frame.dropna(subset="x")
    other = smf.ols("y ~ x", kept).fit(
        cov_type="cluster", cov_kwds={"groups": kept.id.factorize()[0], "use_correction": False}
    )
    assert fit.n_obs == 5 and fit.dropped.tolist() == [2]
    close(flat(fit.stderr, "b", "w"), other.bse * np.sqrt(3 / 2), 1e-6)
    assert jp.mle_estimate(linear_regression("y ~ x"), kept).n_obs == 5


def test_levels_and_transforms_come_from_the_rows_that_count():
    frame = FRAME.assign(weight=1.0).set_axis(np.zeros(60, int))
    frame.iloc[0, [3, 6]], frame.iloc[1, [3, 8]], frame.iloc[2, 3] = ["d", np.nan], ["e", 0], None
    model = linear_regression("out ~ scale(x) + g")
    for data in (frame, pl.from_pandas(frame)):
        fit = jp.mle_estimate(model, data, weights="weight", missing="drop")
        same_fit(fit, jp.mle_estimate(model, FRAME[3:]))
        assert fit.dropped.tolist() == [0, 2]


def test_labels_come_from_the_trace():
    def log_likelihood(params, data):
        effects = (params["z"] * params["sd"])[data["group"]]
        return logpdf.normal(data["out"], data["X"] @ params["w"] + jnp.sum(effects * data["Z"], axis=1))

    def declare(data):
        return {"w": jnp.zeros(data["X"].shape[1]), "z": jp.real((len(data.levels("group")), 2)), "sd": jp.positive(2)}

    formulas = {"X": "~ x", "Z": "~ z", "group": "factor(id)"}
    model = jp.Model(log_likelihood, declare, lambda p: logpdf.normal(p["z"]), None, None, None, formulas)
    fit = jp.map_estimate(model, FRAME, fixed={"w[x]": 0.5, "sd[Intercept]": 1, "sd[z]": 1})
    assert fit.labels[:3] == ["w[Intercept]", "z[300,Intercept]", "z[300,z]"]
    assert fit.params["w"][1] == 0.5


def test_groups_and_batches():
    fits = jp.mle_estimate(MODEL, FRAME, by="h")
    same_fit(fits[1], jp.mle_estimate(linear_regression(), arrays(FRAME[FRAME.h == "v"])))
    close(fits[1].predict(FRAME[:2]), fits.predict(FRAME[:2])[1])

    xs = np.stack([FRAME.x, FRAME.z])
    xs[0, 4] = np.nan
    data = {**FRAME, "x": jp.batched(xs), "out": jp.batched([FRAME.out, FRAME.k])}
    fits = jp.mle_estimate(MODEL, data, missing="drop")
    same_fit(fits[0], jp.mle_estimate(MODEL, FRAME.drop(4)))
    same_fit(fits[1], jp.mle_estimate(MODEL, FRAME.assign(x=FRAME.z, out=FRAME.k)))
    new = {"x": jp.batched(xs[:, :2]), "g": ["c", "c"]}
    close(fits.predict(new)[1], fits[1].predict({"x": xs[1, :2], "g": ["c", "c"]}))


def test_simulated_outcomes_can_be_fitted():
    params = {"w": [1.0, 2, 3], "b": 0.0, "sigma": 1.0}
    plain = jp.mle_estimate(linear_regression(), jp.simulate(linear_regression(), params, arrays(FRAME), 2))
    same_fit(jp.mle_estimate(MODEL, jp.simulate(MODEL, params, FRAME[["x", "g"]], 2)), plain)
    logged = linear_regression("log(z) ~ x + g")
    same_fit(jp.mle_estimate(logged, jp.simulate(logged, params, FRAME, 2)), plain)


def test_the_other_drivers_agree_with_plain_arrays():
    data, new = arrays(FRAME), FRAME[FRAME.g == "c"]
    fit, plain = jp.mle_estimate(MODEL, FRAME), jp.mle_estimate(linear_regression(), data)
    close(fit.predict_interval(new), plain.predict_interval(arrays(new)))
    close(fit.confint(method="profile", names="w[x]")["w[x]"], plain.confint(method="profile", names="w[0]")["w[0]"])
    assert jp.lr_test(jp.mle_estimate(MODEL, FRAME, fixed={"w[x]": 0}), fit).df == 1
    for options in ({"cluster": FRAME.id}, {"method": "parametric"}):
        fits, others = jp.bootstrap(MODEL, FRAME, 2, **options), jp.bootstrap(linear_regression(), data, 2, **options)
        close(fits.predict(new), others.predict(arrays(new)))
    ridge = jp.models.ridge(formula="out ~ x + g")
    close(
        jp.path(ridge, FRAME, "lam", [1, 9]).predict(FRAME),
        jp.path(jp.models.ridge(), data, "lam", [1, 9]).predict(data),
    )
    chosen = jp.cross_validate(ridge, FRAME, "lam", [1, 9], folds="h")
    close(chosen.mean, jp.cross_validate(jp.models.ridge(), data, "lam", [1, 9], folds=FRAME.h).mean)


def test_a_coding_serves_as_formulas():
    coding = jp.mle_estimate(MODEL, FRAME).coding
    table = open_table(dataclasses.replace(MODEL, formulas=coding), FRAME[:1])
    close(table["X"], arrays(FRAME[:1])["X"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("out ~ stray", r"'stray' holds numbers, but 'n\.a\.' in row 3"),
        ("out ~ I(stray == 1)", r"'n\.a\.' in row 3"),
        ("stray ~ x", r"'n\.a\.' in row 3"),
        ("out ~ mixed", r"'mixed' holds numbers, but '\?' in row 59"),
        ("out ~ commas", "numbers as text, such as '1,5'"),
        ("g ~ x", "'g' must hold numbers"),
        ("out ~ gap", r"'gap' is missing \(NaN\) in row 5"),
        ("out ~ I(gap > 0)", r"'gap' is missing \(NaN\) in row 5"),
        ("out ~ log(x)", r"log\(x\) is nan in row 1, where x is -0\.13"),
        ("out ~ C(g, levels=['a', 'b'])", "'g' has the level 'c' in row 2"),
        ("out ~ X", "reads 'X'.*Did you mean 'x'"),
        ("out ~ . - Id", "reads 'Id'"),
        ("Out ~ x", "reads 'Out'"),
        ("out ~ nothing(x)", r"calls nothing\(\)"),
        ("out ~ I(x.rank())", "depends on other rows"),
        ("out ~ x^2", r"I\(x\*\*2\)"),
        ("out ~ x + (1 | id)", "factor"),
        ("out ~ day", "dates"),
        ("out ~ body mass", "backticks"),
        ("~ x", "needs an outcome"),
        ("out + z ~ x", "one outcome"),
    ],
)
def test_bad_formulas_and_columns(formula, message):
    frame = FRAME.assign(
        stray=FRAME.k.astype(str).mask(FRAME.index == 3, "n.a."),
        mixed=[*FRAME.x[:-1], "?"],
        commas="1,5",
        gap=FRAME.k.astype("Int64").mask(FRAME.index == 5),
        day=pd.date_range("2020", periods=60),
    )
    with pytest.raises(jp.InputError, match=message):
        jp.mle_estimate(linear_regression(formula), frame)


@pytest.mark.parametrize("formula", ["y ~ x", "~ x + offset(z)", "x + z"])
def test_a_hand_written_formula_builds_one_entry(formula):
    with pytest.raises(jp.InputError, match=r"formulas\['X'\]"):
        jp.Model(print, {}, formulas={"X": formula})


def test_zero_inflated_poisson_from_a_file(tmp_path):
    entry, table = published("biochemists_zip")
    table.to_csv(tmp_path / "biochemists.csv")

    def log_likelihood(p, d):
        zero, count = d["Z"] @ p["zero"], logpdf.poisson_log(d["art"], d["X"] @ p["count"])
        return jnp.logaddexp(jnp.where(d["art"] == 0, zero, -jnp.inf), count) - jnp.logaddexp(0, zero)

    model = jp.Model(
        log_likelihood,
        lambda d: {"count": jp.real(d["X"].shape[1]), "zero": jp.real(d["Z"].shape[1])},
        predict=lambda p, d: jnp.exp(d["X"] @ p["count"]) / (1 + jnp.exp(d["Z"] @ p["zero"])),
        formulas={"X": "~ fem + C(mar, Treatment('Single')) + kid5 + ment", "Z": "~ kid5 + phd"},
    )
    fit = jp.mle_estimate(model, pd.read_csv(tmp_path / "biochemists.csv"))
    mean = fit.predict(pd.DataFrame({"fem": ["Women"], "mar": "Single", "kid5": 0, "ment": 10, "phd": 3}))

    # R's optimiser stops about 1e-4 short, and the values are printed to five places.
    c = entry["coef"]
    close(flat(fit.params), list(c.values()), 2e-4)
    close(flat(fit.stderr), list(entry["se"].values()), 2e-4)
    rate = np.exp(c["count_Intercept"] + c["count_femWomen"] + 10 * c["count_ment"])
    close(mean, rate / (1 + np.exp(c["zero_Intercept"] + 3 * c["zero_phd"])), 2e-4)
    assert fit.labels[-3:] == ["zero[Intercept]", "zero[kid5]", "zero[phd]"]


def test_importing_loads_nothing_heavy():
    heavy = {"formulaic", "pandas", "narwhals", "polars", "pyarrow", "scipy.sparse", "matplotlib"}
    code = f"import sys, jax; old = set(sys.modules); import jaxprob; print(*(set(sys.modules) - old) & {heavy})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == []
