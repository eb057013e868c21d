"""A killed run resumes from its checkpoint, to the same result."""

import shutil

import numpy as np
import optax
import pandas as pd
import pytest
from common import flat, logistic, logistic_data

import jaxprob as jp
from jaxprob import models
from jaxprob.objective.blocks import Objective
from jaxprob.objective.journal import Journal
from jaxprob.objective.minibatches import Minibatches
from jaxprob.solvers import LBFGS, SGD, Optax

DATA = logistic_data(500, 3)


@pytest.fixture
def work(monkeypatch):
    """Counts passes and fetches of rows, and saves at every chance."""
    calls = []
    for owner, name in ((Objective, "_add_up"), (Minibatches, "fetch")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, method=method: (calls.append(1), method(*given))[1])
    monkeypatch.setattr("jaxprob.objective.journal._INTERVAL", -1)
    monkeypatch.setattr("jaxprob.solvers.updates._SAVING_INTERVAL", -1)
    monkeypatch.setattr("jaxprob.objective.minibatches._MOST_STEPS", 64)
    return calls


@pytest.mark.parametrize(
    "solver",
    [
        LBFGS(),
        SGD(),
        SGD(0.1, 4, average=False, tol=None, max_steps=900, keep_iterates=True),
        Optax(optax.adam(0.01), 8, tol=None, max_steps=900),
    ],
)
def test_resuming(solver, tmp_path, monkeypatch, work):
    model, data, write, writes = logistic(3), DATA, Journal.write, []
    if isinstance(solver, LBFGS):
        pd.DataFrame(DATA["X"], columns=list("uvw")).assign(y=DATA["y"]).to_parquet(data := tmp_path / "data.parquet")
        model = models.logistic_regression("y ~ u + v + w")

    def write_and_copy(journal, *record):
        """The copy is what a kill at that moment would leave."""
        write(journal, *record)
        writes.append(shutil.copy(journal.path, tmp_path / str(len(writes))))

    expected, whole = jp.mle_estimate(model, data, solver=solver), len(work)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "write", write_and_copy)
        jp.mle_estimate(model, data, solver=solver, checkpoint=tmp_path / "first")
    work.clear()
    fit = jp.mle_estimate(model, data, solver=solver, checkpoint=writes[2 * len(writes) // 3])
    assert 1 < len(work) < 0.7 * whole
    for found in (lambda f: flat(f.params), lambda f: flat(f.stderr), lambda f: f.history):
        np.testing.assert_array_equal(found(fit), found(expected))
    np.testing.assert_equal(fit.iterates, expected.iterates)


def test_another_fit_is_refused(tmp_path):
    def fit(data=DATA, rate=0.01, **options):
        solver = Optax(optax.adam(rate), 8, tol=None, max_steps=50)
        return jp.mle_estimate(logistic(3), data, solver=solver, checkpoint=tmp_path / "file", **options)

    fit()
    for change in ({"data": DATA | {"y": np.r_[1 - DATA["y"][:1], DATA["y"][1:]]}}, {"rate": 0.02}, {"seed": 1}):
        with pytest.raises(jp.InputError, match="is of another fit"):
            fit(**change)
    (tmp_path / "file").write_text("My notes, which must survive a slip in the name of a checkpoint.")
    with pytest.raises(jp.InputError, match="checkpoint cannot use"):
        fit()
    assert "notes" in (tmp_path / "file").read_text()
