"""One device, four devices and two processes agree."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from common import close, flat, logistic, logistic_data, same_fit

import jaxprob as jp
from jaxprob import models, priors, solvers


def make_table(rows=1003):
    """Sorted, so that the second process has one class alone, and a site that the first lacks."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=rows), "z": random.normal(size=rows), "n": np.arange(rows) % 3})
    table["y"] = np.where(random.logistic(size=rows) < table.x, "yes", "no")
    table = table.sort_values("y", ignore_index=True)
    return table.assign(site=np.where(table.index > 990, "c", random.choice(["a", "b"], rows)), firm=table.index % 41)


TABLE = make_table()
PRIOR = {"formula": "y ~ x + z + site", "standardize": True}
CASES = {
    "clusters": (models.logistic_regression(prior=priors.Normal(), **PRIOR), {"weights": "n", "cluster": "firm"}),
    "lasso": (models.logistic_regression(prior=priors.Laplace(0.05), **PRIOR), {"weights": "n"}),
    "by hand": (
        jp.Model(lambda p, data: jp.logpdf.normal(data["x"], p["means"][data["n"]]), {"means": jp.real(3)}),
        {},
    ),
    "sgd": (models.logistic_regression("y ~ scale(x)"), {"solver": solvers.SGD(0.1, 4, tol=None, max_steps=50)}),
}


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))


@pytest.fixture
def devices_used(monkeypatch):
    used, compiled = set(), jp.objective.runtime.compiled

    def spy(*arguments, **options):
        executable = compiled(*arguments, **options)

        def call(*given):
            result = executable(*given)
            used.update(*(part.devices() for part in jax.tree.leaves(result)))
            return result

        return call

    monkeypatch.setattr("jaxprob.objective.runtime.compiled", spy)
    return used


@pytest.mark.parametrize("name", ["clusters", "lasso"])
def test_rows_over_four_devices(name, mesh, devices_used):
    model, options = CASES[name]
    fit = jp.map_estimate(model, TABLE, mesh=mesh, **options)
    assert len(devices_used) == 4
    same_fit(fit, jp.map_estimate(model, TABLE, **options))


def test_members_over_four_devices(mesh, devices_used):
    data = logistic_data(70, 2)
    data["y"] = jp.batched(np.random.default_rng(0).permuted(np.tile(data["y"], (203, 1)), axis=1))
    fit = jp.mle_estimate(logistic(2), data, mesh=mesh)
    assert len(devices_used) == 4
    expected = jp.mle_estimate(logistic(2), data)
    close([flat(fit.params), flat(fit.stderr)], [flat(expected.params), flat(expected.stderr)])


def test_dependent_rows_stay_on_one_device(mesh):
    model = jp.Model(lambda p, data: -((data["x"] - data["x"].mean() - p["m"]) ** 2), {"m": 1.0})
    close(jp.mle_estimate(model, TABLE, mesh=mesh).params["m"], 0)
    with pytest.raises(jp.InputError, match="mesh must be a"):
        jp.mle_estimate(model, TABLE, mesh=jax.devices())


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("host.py"), str(port)]
    hosts = [subprocess.Popen([*command, str(i), tmp_path], stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        lines = [
            [line for line in host.communicate(timeout=240)[0].splitlines() if "Gloo]" not in line] for host in hosts
        ]
    finally:
        for host in hosts:
            host.kill()
    for name, (model, options) in CASES.items():
        fits = [jp.load(tmp_path / f"{name} {i}") for i in range(2)]
        assert flat(fits[0].params).tolist() == flat(fits[1].params).tolist()
        same_fit(fits[0], jp.map_estimate(model, TABLE, **options))
    assert [f"On process 1: {line}" for line in lines[1][:2]] == lines[0][:2]
    assert "x is inf in row 5" in lines[1][0]
    assert "cov must be" in lines[1][1]
    assert all("processes disagree" in own[2] and own[2] == own[3] for own in lines)
    assert "was lost" in lines[0][4]
