"""`jaxprob fit`: the right numbers from a table however it was saved, or one line that names the cause."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from common import close

import jaxprob as jp
from jaxprob.cli import main

CSV = "id,dose,arm,ill\n1,0.5,a,no\n2,1.5,b,yes\n3,2.5,a,yes\n1,3,b,no\n2,4.25,a,no\n3,5,b,yes\n1,6,a,yes\n2,1,b,no\n"
FRAME, FORMULA = pd.read_csv(io.StringIO(CSV)), "ill ~ dose + arm"
SEMICOLONS = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def fit(tmp_path, capsys):
    """Runs the command, and returns its status, its output and its error."""

    def run(content, *options, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["fit", str(tmp_path / name), "--model=logistic_regression", f"--formula={FORMULA}", *options])
        out, err = capsys.readouterr()
        return status, json.loads(out, parse_constant=pytest.fail) if out and "--json" in options else out, err

    return run


def agrees(result, expected):
    assert list(result["params"]) == expected.structure.labels
    close(list(result["params"].values()), expected.elements.values, 1e-12)
    close(list(result["stderr"].values()), expected.elements.stderr, 1e-12)


@pytest.fixture(scope="module")
def expected():
    return jp.mle_estimate(jp.models.logistic_regression(FORMULA), FRAME)


def test_summary_and_saved_fit(fit, expected, tmp_path):
    assert fit(CSV, "--save", str(tmp_path / "fit")) == (0, f"{expected.summary()}\n", "")
    close(jp.load(tmp_path / "fit").predict(FRAME), expected.predict(FRAME))
    agrees(fit(FRAME.to_parquet(), "--json", name="data.parquet")[1], expected)


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace(",", "\t"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        FRAME.to_csv(decimal=","),
        "\ufeff" + CSV.replace("\n", "\r\n") + ",,,\r\n\r\n",
        '\nA trial, by "dose\nill,,,\n\n' + CSV.replace("\n3,2", "\n\n3,2"),
        CSV.replace(",", " , "),
        CSV.replace("yes", "TRUE").replace("no", "FALSE"),
        CSV.replace("\n1,3", "\nNA,3e0"),
    ],
)
def test_forms_of_one_file_give_one_result(fit, expected, content):
    agrees(fit(content, "--json")[1], expected)


def test_options(fit, expected):
    options = "--json", "--prior=normal(scale=2)", "--weights=id", "--cluster=id", "--fixed=b=1", "--missing=drop"
    result = fit("Title\n" + CSV + "\n1,,a,no\n", *options, "--classes", "yes", "no")[1]
    model = jp.models.logistic_regression(FORMULA, prior=jp.priors.Normal(2), classes=["yes", "no"])
    agrees(result, jp.map_estimate(model, FRAME, weights="id", cluster="id", fixed={"b": 1}))
    assert (result["estimator"], result["dropped"], result["classes"]) == ("MAP", [12], ["yes", "no"])

    result = fit(CSV.replace("dose", "dose mg"), "--json", "--model=ridge", "--lam=3", "--formula=id ~ `dose mg`")[1]
    x = FRAME.dose - FRAME.dose.mean()
    close(result["params"]["w[dose mg]"], x @ FRAME.id / (x @ x + 3))
    agrees(fit(CSV.encode("utf-16"), "--json", "--encoding=utf-16")[1], expected)


def test_a_long_file_is_read_as_a_short_one_is(fit, expected):
    long = "Title\n" + CSV + CSV.partition("\n")[2] * 199 + "\n1,NA,a,no\n"
    result = fit(long, "--json", "--missing=drop")[1]
    close(list(result["params"].values()), expected.elements.values)
    assert (result["n_obs"], result["dropped"]) == (1600, [1604])
    assert "'dose' holds numbers, but '?' in line 1604" in fit(long.replace("NA", "?"))[2]
    assert "line 1604" in fit(long.replace("NA", "1,5"))[2]


def test_a_failed_fit_has_status_1_and_valid_json(fit):
    status, result, error = fit(FRAME.assign(ill=np.where(FRAME.dose > 2, "yes", "no")).to_csv(), "--json")
    assert (status, result["status"], result["stderr"]["w[dose]"]) == (1, "unbounded", None)
    assert "w[dose]" in error


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV.replace("2.5", "2.5?"), [], "'dose' holds numbers, but '2.5?' in line 4"),
        ("Title\n\n" + CSV.replace("2.5", ""), [], "'dose' is missing (NaN) in line 6. Fill it in, or pass --missing"),
        (CSV.replace("dose", "Dose"), [], "Did you mean 'Dose'?"),
        (CSV.replace("3,b", "3,B"), [], "both 'b' and, in line 5, 'B'"),
        (SEMICOLONS.replace("4,25", "1.425,5"), [], "'1.425,5' in line 6"),
        ("dose;arm;ill\n1.250;a;no\n900;b;yes\n", [], "'1.250' in line 2, where the mark"),
        ('dose,arm,ill\n"1,250",a,no\n900,b,yes\n', [], "'1,250' in line 2, where the mark"),
        ("dose,arm,ill\n1 mg,a,no\n2.5 mg,b,yes\n", [], "'1 mg' in line 2"),
        (CSV.replace("3,b", "3,b."), [], "both 'b' and, in line 5, 'b.'"),
        ("dose,arm,ill\n" + "".join(f"2024-01-{day},a,no\n" for day in range(10, 30)), [], "20 different texts"),
        (CSV + "Total,23.75,a,no\n", [], "Line 10"),
        (CSV + "1,2,5,a,no\n", [], "line 10"),
        (CSV.replace("id", "dose"), [], "2 columns named 'dose'"),
        (CSV.replace("1,b,no", "1,b,maybe"), [], "The outcome must have 2 classes"),
        (CSV.encode("utf-16"), [], "--encoding"),
        ("", [], "not a table"),
        (CSV, ["--model=logistic"], "Did you mean 'logistic_regression'?"),
        (CSV, ["--lam=2"], "takes no --lam"),
        (CSV, ["--prior=Normal(sd=2)"], "Normal(scale=1)"),
        (CSV, ["--prior=Laplace(-1)"], "must be positive"),
        (CSV, ["--cluster=ID"], "Did you mean 'id'?"),
        (CSV, ["--formula=ill ~ dose mg"], "backticks"),
        (CSV, ["--level=95"], "between 0 and 1"),
    ],
)
def test_bad_input_has_status_2_and_one_line(fit, content, options, message):
    status, out, error = fit(content, *options)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_damaged_parquet_file(fit):
    status, _, error = fit(FRAME.to_parquet()[:-9], name="data.parquet")
    assert status == 2 and "not a readable Parquet file" in error
