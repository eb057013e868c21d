"""Results as text and as HTML, and progress bars."""

import copy
import pickle
import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from common import T8, logistic

import jaxprob as jp
from jaxprob import models, progress
from jaxprob.inference.comparison import LikelihoodRatio
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import Elements
from jaxprob.results.summary import Summary, summarise

NAME = "<img src=x> & $a$"
DATA = {"X": pd.DataFrame({NAME: np.arange(12.0)}), "y": np.arange(12.0) % 5 + np.arange(12.0)}
YS = jp.batched(np.stack([DATA["y"], DATA["y"][::-1]]))
RIDGE = models.ridge()


def linear(data=DATA, **options):
    return jp.mle_estimate(models.linear_regression(), data, **options)


def parse(result):
    """Its HTML, which must be well formed and hold only our own tags."""
    root = ElementTree.fromstring(result._repr_html_())
    assert {node.tag for node in root.iter()} <= {"div", "table", "thead", "tbody", "tr", "th", "td"}
    return root


def cells(result):
    return [[cell.text or "" for cell in row] for row in parse(result).iter("tr")]


RESULTS = {
    "fit": (linear, f"w[{NAME}]"),
    "batch": (lambda: linear({**DATA, "y": YS}), f"w[{NAME}]"),
    "bootstrap": (lambda: jp.bootstrap(models.linear_regression(), DATA, 20), f"w[{NAME}]"),
    "path": (lambda: jp.path(RIDGE, DATA, "lam", [1, 10]), "10"),
    "cross-validation": (lambda: jp.cross_validate(RIDGE, DATA, "lam", [1, 10], folds=2), "one_se"),
    "profile": (lambda: linear().profile(f"w[{NAME}]", [0, 1]), f"w[{NAME}]"),
    "comparison": (lambda: jp.compare({NAME: linear(), "null": linear(fixed={"w": 0})}), NAME),
    "test": (lambda: jp.lr_test(linear(fixed={"w": 0}), linear()), "<0.0001"),
    "tests": (lambda: LikelihoodRatio(np.array([20, np.nan]), 1, np.array([8e-6, np.nan])), "<0.0001"),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_every_result_shows_the_same_table_as_text_and_as_html(kind):
    make, cell = RESULTS[kind]
    result = make()
    assert any(cell in row for row in cells(result))
    assert " ".join(parse(result).itertext()).split() == repr(result).split()
    assert result.summary()._repr_html_() == result._repr_html_()


def test_a_summary_is_text_and_escapes_every_part():
    summary = Summary([NAME], [["", NAME, ""], ["a", "1", NAME], ["b"]], ["", NAME])
    assert summary.splitlines() == [NAME, "", f"   {NAME}", f"a  {'1':>{len(NAME)}}  {NAME}", "b", "", NAME]
    assert [text for text in parse(summary).itertext() if text.strip()] == [NAME, NAME, "a", "1", NAME, "b", NAME]
    assert "mathjax_ignore" in parse(summary).get("class")
    assert not re.search("color|background", summary._repr_html_())  # the theme's are inherited
    for twin in (pickle.loads(pickle.dumps(summary)), copy.deepcopy(summary)):
        assert (twin, twin._repr_html_()) == (summary, summary._repr_html_())


def test_one_label_is_the_same_as_among_all():
    structure = Structure({"m": jp.real((2, 3), labels=[["a", "b"], None]), "s": 1.0, "t": {"k": np.ones(2)}}, {})
    assert [structure.label(i) for i in range(structure.size)] == structure.labels


def described(structure, **fields):
    """What a summary reads of a fit, with every estimate 1 and every standard error 0.5."""
    size = structure.size
    elements = Elements(np.ones(size), np.zeros(size, np.int8), np.full((size, 1), 0.5), None)
    fit = vars(jp.mle_estimate(logistic(), T8)) | {"structure": structure, "elements": elements, "aic": 1.0, "bic": 2.0}
    return summarise(SimpleNamespace(**fit | fields), 0.95, 2.0)


def test_a_long_table_keeps_its_ends():
    rows = [row[0] for row in cells(described(Structure({"w": jp.real(500), "b": jp.real()}, {})))]
    assert rows[50:53] == ["w[49]", "... 441 more", "w[491]"]
    assert rows[-1] == "b"


def test_integrated_parameters_get_a_few_rows_and_no_tests():
    structure = Structure({"u": jp.real(10**6), "b": jp.real()}, {"tau": jp.positive()})
    summary = described(structure, estimator="EB", integrated=("u",), log_marginal_likelihood=-7.0)
    assert summary.heading[0] == "Empirical Bayes: converged"
    assert summary.heading[2].startswith("log marginal likelihood -7.0000, AIC")
    rows = {row[0]: row[-2:] for row in cells(summary)[1:]}
    assert list(rows) == ["b", "tau", *(f"u[{i}]" for i in range(5)), "... 999,995 more"]
    assert (rows["b"], rows["u[0]"]) == (["0.0455", ""], ["", "integrated"])
    assert "labels" not in vars(structure)


@pytest.mark.parametrize("kind", ["fit", "batch", "bootstrap", "path", "cross-validation"])
def test_long_work_in_a_notebook_shows_one_bar(kind, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setattr(progress, "_PATIENCE", 0.0)
    RESULTS[kind][0]()
    shown = capsys.readouterr().err
    assert len(re.findall(r"\r +\r", shown)) == 1  # each bar wipes its line when it closes
    assert "\n" not in shown
