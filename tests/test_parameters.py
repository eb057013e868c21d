"""Every kind of parameter, free and held."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from common import close, design, flat, logistic, logistic_data, newton_logistic, normal
from scipy import optimize

import jaxprob as jp
from jaxprob import logpdf


def test_declared_order_is_kept():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], jnp.array([p["z"], p["m"], p["a"]]), jnp.array([1.0, 2, 3])),
        {"z": 0.0, "m": 0.0, "a": 0.0},
    )
    fit = jp.mle_estimate(model, {"y": [1.0, 2, 3]}, fixed={"m": 7})
    assert (list(fit.params), fit.labels) == (["z", "m", "a"], ["z", "a"])
    close(flat(fit.params), [1, 7, 3])
    close(flat(fit.stderr), [1, 0, 3])
    close(fit.covariance, np.diag([1, 9]))
    assert (fit.flags["m"], fit.n_params) == ("fixed", 2)


@pytest.mark.parametrize("key", ["w[dose]", "w[1]"])
def test_one_element_held_by_its_label(key):
    data = logistic_data(80, 3)
    model = jp.Model(logistic().log_likelihood, {"w": jp.real(labels=["age", "dose", "sex"]), "b": 0.0})
    fit = jp.mle_estimate(model, data, fixed={key: 0})
    estimate, error = newton_logistic({"X": data["X"][:, [0, 2]], "y": data["y"]})
    close(flat(fit.params), np.insert(estimate, 1, 0))
    close(flat(fit.stderr), np.insert(error, 1, 0))
    assert fit.params["w"][1] == 0
    assert fit.labels == ["w[age]", "w[sex]", "b"]
    close(fit.confint(names=["w[sex]"])["w[sex]"], estimate[1] + 1.959963984540054 * error[1] * np.array([-1, 1]))


def test_everything_held():
    fit = jp.mle_estimate(normal(), {"y": [0.0]}, fixed={"mean": 0, "sd": 1})
    close(fit.log_likelihood, -np.log(2 * np.pi) / 2)
    assert (fit.converged, fit.labels, fit.covariance.shape) == (True, [], (0, 0))


def test_hyperparameters_are_held():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["mean"]),
        {"mean": 0.0},
        lambda p: logpdf.normal(p["mean"], 0, p["scale"]),
        {"scale": jp.positive()},
    )
    for options, scale in (({}, 1), ({"fixed": {"scale": 0.5}}, 0.5), ({"init": {"scale": 2}}, 2)):
        fit = jp.map_estimate(model, {"y": [3.0]}, **options)
        close(flat(fit.params), [3 / (1 + scale**-2), scale])
        close(flat(fit.stderr), [(1 + scale**-2) ** -0.5, 0])
    close(jp.mle_estimate(model, {"y": [3.0]}).params["mean"], 3)


def test_a_pytree():
    x, y, random = design(30, 2)
    y = y + random.normal(size=30)

    def rows(params, data):
        layer, noise = params["net"]["layers"][0], params["net"]["noise"]
        return logpdf.normal(data["y"], data["X"] @ layer["kernel"] + layer["bias"], noise)

    net = {"layers": [{"kernel": [0.0, 0.0], "bias": jnp.zeros(())}], "noise": jp.positive()}
    fit = jp.mle_estimate(jp.Model(rows, {"net": net}), {"X": x, "y": y}, fixed={"net.layers.0.bias": 0})
    close(fit.params["net"]["layers"][0]["kernel"], np.linalg.lstsq(x, y)[0])
    assert fit.labels == ["net.layers.0.kernel[0]", "net.layers.0.kernel[1]", "net.noise"]
    assert fit.confint()["net"]["layers"][0]["kernel"].shape == (2, 2)
    assert (
        jp.mle_estimate(
            jp.Model(rows, {"net": net}), {"X": x, "y": y}, init=fit.params, fixed={"net.layers.0.bias": 0}
        ).steps
        == 0
    )


def test_a_simplex_with_an_element_held():
    model = jp.Model(lambda p, d: logpdf.multinomial(d["counts"], p["p"]), {"p": jp.simplex(3)})
    fit = jp.mle_estimate(model, {"counts": [[5, 1, 3]]}, fixed={"p[0]": 0.2})
    close(fit.params["p"], [0.2, 0.2, 0.6])
    close(fit.stderr["p"], 0.8 * np.sqrt(3 / 64) * np.array([0, 1, 1]))
    assert fit.n_params == 1
    close(
        jp.mle_estimate(model, {"counts": [[5, 1, 3]]}, fixed={"p[0]": 0.2, "p[2]": 0.7}).params["p"], [0.2, 0.1, 0.7]
    )
    close(jp.mle_estimate(model, {"counts": [[0, 1, 3]]}, fixed={"p[0]": 0}).params["p"], [0, 0.25, 0.75])
    with pytest.raises(jp.InputError, match="sum of 1"):
        jp.mle_estimate(model, {"counts": [[5, 1, 3]]}, fixed={"p[0]": 0.7, "p[1]": 0.7})


ORDERED = jp.Model(lambda p, d: logpdf.normal(d["y"], p["at"]), {"at": jp.ordered(5)})


def test_ordered_is_isotonic_regression():
    y = np.array([1.0, 4, 2, 6, 9])
    fit = jp.mle_estimate(ORDERED, {"y": y})
    close(fit.params["at"], optimize.isotonic_regression(y).x)
    assert fit.params["at"][1] == fit.params["at"][2]
    close(fit.stderr["at"][[0, 3, 4]], 1)


@pytest.mark.parametrize(
    ("fixed", "expected"),
    [
        ({"at[2]": 4}, [1, 3, 4, 7, 9]),
        ({"at[0]": -9, "at[3]": 4}, [-9, 3, 4, 4, 9]),
        ({"at[4]": 0}, [0] * 5),
        ({"at[1]": 20}, [1, 20, 20, 20, 20]),
    ],
)
def test_ordered_with_elements_held(fixed, expected):
    close(jp.mle_estimate(ORDERED, {"y": [1.0, 3, 5, 7, 9]}, fixed=fixed).params["at"], expected)


def gaussian(spec):
    return jp.Model(lambda p, d: logpdf.multivariate_normal(d["X"], jnp.zeros(3), p["S"]), {"S": spec})


def test_covariance():
    x = design(40, 3)[0] * [1e-2, 1, 1e3]
    fit, s = jp.mle_estimate(gaussian(jp.covariance(3, labels=list("abc"))), {"X": x}), x.T @ x / 40
    close(fit.params["S"] / s, 1)
    close(fit.stderr["S"] / np.sqrt((s**2 + np.outer(np.diag(s), np.diag(s))) / 40), 1)
    assert (fit.n_params, fit.labels[1]) == (6, "S[a,b]")


@pytest.mark.parametrize(
    ("spec", "fixed"),
    [
        (jp.covariance(3), {"S[0,0]": 2.0}),
        (jp.covariance(3), {"S[1,2]": 0.0}),
        (jp.covariance(3), {"S[1,0]": 1.5, "S[2,2]": 3.0}),
        (jp.correlation(3), {}),
        (jp.correlation(3), {"S[2,1]": 0.3}),
    ],
)
def test_matrices_with_elements_held(spec, fixed):
    x = design(60, 3)[0]
    fit = jp.mle_estimate(gaussian(spec), {"X": x}, fixed=fixed)
    matrix, free = fit.params["S"], fit.flags["S"] == ""
    assert all(
        matrix[int(key[2]), int(key[4])] == matrix[int(key[4]), int(key[2])] == value for key, value in fixed.items()
    )
    assert np.count_nonzero(np.tril(free)) == fit.n_params == (6 if spec.domain.diagonal == 0 else 3) - len(fixed)
    precision = np.linalg.inv(matrix)
    close((precision @ (x.T @ x / 60) @ precision - precision)[free], 0)  # the score of each free element


def test_a_singular_covariance_is_on_its_bound():
    x = design(200, 3)[0] @ np.array([[2.0, 2, 0], [0.1, -0.1, 0], [0, 0, 0]])
    x = x[:, :2]
    model = jp.Model(
        lambda p, d: logpdf.multivariate_normal(d["X"], jnp.zeros(2), p["S"] + jnp.eye(2)), {"S": jp.covariance(2)}
    )
    fit = jp.mle_estimate(model, {"X": x})
    values, vectors = np.linalg.eigh(x.T @ x / 200)
    close(fit.params["S"], (values[1] - 1) * np.outer(vectors[:, 1], vectors[:, 1]))
    assert fit.flags["S"][0, 1] == "at_bound"


def test_a_model_is_immutable():
    specs = {"w": jp.real(1), "b": jp.real()}
    model = jp.Model(logistic().log_likelihood, specs)
    specs["c"] = 1
    assert list(pickle.loads(pickle.dumps(model)).params) == ["w", "b"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.params = {}
    with pytest.raises(TypeError):
        model.params["c"] = 1
