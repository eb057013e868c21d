"""Draws match reference posteriors, closed forms and known distributions."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from common import close
from scipy import stats

import jaxprob as jp
from jaxprob import logpdf, models, priors
from jaxprob.parameters.layout import Layout
from jaxprob.parameters.structure import Structure
from jaxprob.sampling import adaptation
from jaxprob.sampling.adaptation import improve_root, plan_windows
from jaxprob.sampling.coordinates import Coordinates
from jaxprob.sampling.diagnostics import measure_mixing
from jaxprob.sampling.frames import Frame
from jaxprob.sampling.streams import wrap_key
from jaxprob.solvers.box import Box


def agrees(draws, mean, sd, error=0.0):
    """Means within 4 Monte Carlo errors, the oracle's `error` included, and standard deviations within 10%."""
    draws = draws.reshape(*draws.shape[:2], -1)
    errors = np.hypot(measure_mixing(draws).mcse, error)
    np.testing.assert_array_less(abs(draws.mean(axis=(0, 1)) - mean), 4 * errors)
    np.testing.assert_allclose(draws.std(axis=(0, 1)), np.broadcast_to(sd, errors.shape), rtol=0.1)


def follows(draws, distribution):
    agrees(draws, distribution.mean(), distribution.std())


def eight_schools(data):
    def effects(p):
        return p["mu"] + p["tau"] * p["z"]

    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], effects(p), d["sigma"]),
        {"z": jp.real(8), "mu": jp.real(), "tau": jp.positive()},
        lambda p: logpdf.normal(p["z"]).sum() + logpdf.normal(p["mu"], 0, 5) + logpdf.half_cauchy(p["tau"], 5),
    )
    return model, data, lambda p: {**p, "theta": effects(p)}


def kidiq(data):
    model = jp.Model(
        lambda p, d: logpdf.normal(d["kid_score"], p["beta"][0] + p["beta"][1] * d["mom_iq"], p["sigma"]),
        {"beta": jp.real(2), "sigma": jp.positive()},
        lambda p: logpdf.half_cauchy(p["sigma"], 2.5),
    )
    return model, data, dict


def autoregression(data):
    y, order = np.array(data["y"]), data["K"]
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["alpha"] + d["lags"] @ p["beta"], p["sigma"]),
        {"alpha": jp.real(), "beta": jp.real(order), "sigma": jp.positive()},
        lambda p: logpdf.normal(jnp.append(p["beta"], p["alpha"]), 0, 10).sum() + logpdf.half_cauchy(p["sigma"], 2.5),
    )
    return model, {"y": y[order:], "lags": np.column_stack([y[order - k : -k] for k in range(1, order + 1)])}, dict


def garch(data):
    def rows(p, d):
        def step(variance, y):
            return p["alpha0"] + p["shares"][0] * (y - p["mu"]) ** 2 + p["shares"][1] * variance, variance

        return logpdf.normal(d["y"], p["mu"], jnp.sqrt(jax.lax.scan(step, d["sigma1"] ** 2, d["y"])[1]))

    model = jp.Model(rows, {"mu": jp.real(), "alpha0": jp.positive(), "shares": jp.simplex(3)})
    return model, data, lambda p: {**p, "alpha1": p["shares"][0], "beta1": p["shares"][1]}


def mixture(data):
    def rows(p, d):
        first, second = (logpdf.normal(d["y"], p["mu"][k], p["sigma"][k]) for k in range(2))
        return jnp.logaddexp(jnp.log(p["theta"]) + first, jnp.log1p(-p["theta"]) + second)

    def log_prior(p):
        return (logpdf.normal(p["mu"], 0, 2) + logpdf.half_normal(p["sigma"], 2)).sum() + logpdf.beta(p["theta"], 5, 5)

    return (
        jp.Model(rows, {"mu": jp.ordered(2), "sigma": jp.positive(2), "theta": jp.unit_interval()}, log_prior),
        data,
        dict,
    )


REFERENCES = {"eight_schools": eight_schools, "kidiq": kidiq, "arK": autoregression, "garch": garch}
REFERENCES["low_dim_gauss_mix"] = mixture


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_posteriors(name):
    data, known = (
        json.loads(reference.path(f"posteriors/{name}/{part}.json").read_text()) for part in ("data", "reference")
    )
    model, data, report = REFERENCES[name](data)
    draws = jp.sample(model, data).derive(report)
    for label, moments in known["parameters"].items():
        parameter, _, index = label.rstrip("]").partition("[")
        values = draws[parameter][..., int(index) - 1] if index else draws[parameter]
        agrees(values, moments["mean"], moments["sd"], moments["mcse_mean"])


def test_a_coin_whose_mode_is_on_the_bound():
    posterior = jp.sample(models.bernoulli(priors.Beta(0.5, 0.5)), {"y": np.zeros(10)})
    follows(posterior.draws["p"], stats.beta(0.5, 10.5))


def test_a_weighted_die_in_float32():
    data, counts = {"y": ["a", "b", "c", "d"]}, np.array([7, 1, 0, 22])
    posterior = jp.sample(models.categorical(priors.Dirichlet(2.0)), data, weights=counts, dtype="float32")
    assert posterior.draws["p"].dtype == np.float32
    follows(posterior.draws["p"], stats.beta(2 + counts, 36 - counts))


def test_a_regression_in_raw_units_is_normal_inverse_gamma():
    random, n = np.random.default_rng(0), 25
    x = (random.standard_normal((n, 2)) + 50) * [1e-3, 1e4]
    y = x @ [1e6, 0.3] + 1e3 * random.standard_normal(n)
    posterior = jp.sample(models.linear_regression(), {"X": x, "y": y}, priors={"sigma": lambda s: -jnp.log(s)})
    design = np.linalg.pinv(np.column_stack([x, np.ones(n)]))
    beta = design @ y
    squares = ((y - x @ beta[:2] - beta[2]) ** 2).sum()
    follows(posterior.values[..., :3], stats.t(n - 3, beta, np.sqrt(squares / (n - 3) * (design**2).sum(axis=1))))
    follows(posterior.draws["sigma"] ** 2, stats.invgamma((n - 3) / 2, scale=squares / 2))


def prior_only(params, log_prior, **more):
    return jp.Model(lambda p, d: log_prior(p), params, **more)


def wishart(matrix, df):
    return (df - len(matrix) - 1) / 2 * jnp.linalg.slogdet(matrix)[1] - jnp.trace(matrix) / 2


def test_every_constraint_gives_its_known_distribution():
    specs = {"gamma": jp.positive(), "below": jp.interval(-np.inf, 3), "flat": jp.interval(-2, 6)}
    specs |= {"sorted": jp.ordered(3), "S": jp.covariance(3), "R": jp.correlation(3)}
    specs |= {"pieces": jp.simplex(4), "between": jp.ordered(4)}

    def log_density(p):
        total = logpdf.gamma(p["gamma"], 3.0, 2.0) + logpdf.gamma(3 - p["below"], 2.0) + wishart(p["S"], 7)
        return total + logpdf.normal(p["sorted"]).sum() + logpdf.lkj(p["R"], 2.0)

    fixed = {"pieces[1]": 0.4, "between[0]": 0.0, "between[3]": 1.0}
    draws = jp.sample(prior_only(specs, log_density), fixed=fixed, warmup=300).draws
    follows(draws["gamma"], stats.gamma(3, scale=0.5))
    follows(3 - draws["below"], stats.gamma(2))
    follows(draws["flat"], stats.uniform(-2, 8))
    follows(stats.norm.cdf(draws["sorted"]), stats.beta([1, 2, 3], [3, 2, 1]))
    agrees(draws["S"], 7 * np.eye(3).ravel(), np.sqrt(7 + 7 * np.eye(3)).ravel())
    follows(draws["R"][..., [1, 2, 2], [0, 0, 1]], stats.beta(2.5, 2.5, loc=-1, scale=2))
    follows(draws["pieces"][..., [0, 2, 3]] / 0.6, stats.beta(1, 2))
    follows(draws["between"][..., 1:3], stats.beta([1, 2], [2, 1]))
    assert (draws["pieces"][..., 1] == 0.4).all()


@pytest.mark.parametrize(
    ("spec", "fixed"),
    [
        (jp.interval(1, 4, 3), {"v[1]": 2.0}),
        (jp.interval(-np.inf, 2, 2), {}),
        (jp.simplex(5, init=[0.1, 0.2, 0.3, 0.15, 0.25]), {}),
        (jp.simplex(5), {"v[4]": 0.3, "v[1]": 0.1}),
        (jp.ordered(4), {}),
        (jp.ordered(6), {"v[3]": 1.0}),
        (jp.ordered(7), {"v[1]": -1.0, "v[5]": 2.0}),
        (jp.covariance(1), {}),
        (jp.covariance(4), {}),
        (jp.covariance(4), {"v[1,1]": 2.0}),
        (jp.covariance(4), {"v[2,0]": 0.1, "v[3,2]": 0.0}),
        (jp.correlation(4), {}),
        (jp.correlation(4), {"v[2,1]": 0.2}),
    ],
)
def test_jacobians_match_finite_differences(spec, fixed):
    layout = Layout(Structure({"u": jp.positive(), "v": spec}, {}), {}, fixed)
    coordinates, owners = Coordinates(layout), layout.owners()
    free = [list(owners).index(coordinate) for coordinate in coordinates.kept]

    def discrepancy(z):
        steps = 1e-6 * np.eye(len(z))
        jacobian = (coordinates.to_elements(z + steps) - coordinates.to_elements(z - steps))[:, free] / 2e-6
        x, first = coordinates.constrain(np, z, coordinates.anchors)
        return first + coordinates.log_jacobian(np, x) - np.linalg.slogdet(jacobian)[1]

    points = np.random.default_rng(0).uniform(-0.6, 0.6, (4, layout.dimension))
    close([discrepancy(z) for z in points], discrepancy(0 * points[0]), 1e-7)  # equal up to a constant
    start = coordinates.unconstrain(
        *Box.between(layout.lower, layout.upper, np.float64).place(np, layout.start, layout.pinned)
    )
    close(coordinates.to_elements(start), layout.to_elements(layout.start))


def test_a_laplace_prior_with_its_scale_held_or_freed():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["w"]),
        {"w": jp.real()},
        lambda p: logpdf.laplace(p["w"], 0.0, p["scale"]),
        {"scale": jp.positive(init=0.5)},
    )
    w, scale = np.linspace(-8, 8, 1601)[:, None], np.linspace(0.005, 8, 1600)

    def moments(values, density):
        mean = (values * density).sum() / density.sum()
        return mean, np.sqrt(((values - mean) ** 2 * density).sum() / density.sum())

    held = jp.sample(model, {"y": [1.0]})
    assert (held.draws["scale"] == 0.5).all()
    agrees(held.draws["w"], *moments(w, stats.norm.pdf(1 - w) * stats.laplace.pdf(w, 0, 0.5)))
    freed = jp.sample(model, {"y": [1.0]}, priors={"scale": lambda value: logpdf.gamma(value, 6.0, 4.0)})
    joint = stats.norm.pdf(1 - w) * stats.laplace.pdf(w, 0, scale) * stats.gamma.pdf(scale, 6, scale=0.25)
    agrees(freed.draws["w"], *moments(w, joint))
    agrees(freed.draws["scale"], *moments(scale, joint))


def test_many_parameters_of_unequal_scales_need_no_hessian():
    scales = np.geomspace(1e-3, 1e3, 250)
    model = prior_only({"w": jp.real(250)}, lambda p: logpdf.normal(p["w"], 5 * scales, scales).sum())
    posterior = jp.sample(model, warmup=200, draws=2000, chains=2)
    assert "low-rank mass matrix and" in posterior.description
    agrees(posterior.draws["w"], 5 * scales, scales)


def test_random_streams_are_splitmix64_and_independent():
    def draw(key):
        keys = jax.random.split(jax.random.fold_in(key, 1), 2)
        return jax.vmap(jax.random.uniform)(jnp.concatenate([key[None], jax.random.fold_in(key, 0)[None], keys]))

    def both(data):
        keys = jax.vmap(lambda i: jax.random.fold_in(wrap_key(data), i))(jnp.arange(20_000))
        return jax.random.bits(wrap_key(data), (2,), np.uint64), jax.vmap(draw)(keys)

    with jax.enable_x64(True):
        bits, uniforms = map(np.asarray, jax.jit(both)(np.zeros(2, np.uint32)))
    assert bits.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # the generator's first outputs from seed 0
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 1e-3
    close(np.corrcoef(np.hstack([uniforms[1:], uniforms[:-1]]).T), np.eye(8), 4 / np.sqrt(20_000))


def test_the_mass_matrix_of_a_gaussian_is_learned_from_unmixed_draws(monkeypatch):
    random = np.random.default_rng(0)
    covariance = (0.9 + 0.1 * np.eye(3)) * np.outer([1, 2, 30], [1, 2, 30])
    points = 3 + random.standard_normal((2, 10, 3)).cumsum(axis=1)
    gradients = -points @ np.linalg.inv(covariance)
    root = improve_root(np.eye(3), points, gradients)
    left = np.linalg.eigvals(np.linalg.solve(root @ root.T, covariance)).real
    assert (abs(np.log(left)) < np.log(2)).all()  # the factor that is ignored
    monkeypatch.setattr(adaptation, "_IGNORED", 1.0)
    monkeypatch.setattr(adaptation, "_RIDGE", 0.0)
    root = improve_root(np.eye(3), points, gradients)
    close(root @ root.T, covariance, 1e-6)


def test_a_low_rank_mass_matrix_finds_a_ridge_from_fewer_draws_than_parameters():
    ridge = np.full(400, 0.05)  # of length 1, along which the deviation is 50
    noise = np.random.default_rng(0).standard_normal((2, 100, 400))
    points, gradients = (noise + (gain - 1) * (noise @ ridge)[..., None] * ridge for gain in (50, 1 / 50))
    root = improve_root(adaptation.diagonal_root(np.ones(400), "low-rank"), points, -gradients)
    lengths = np.linalg.svd(Frame(None, root).stretch(np.eye(400)), compute_uv=False)
    assert lengths[0] > 5 * lengths[1] and lengths[1] < 2 * lengths[-1]


@pytest.mark.parametrize("warmup", [0, 1, 55, 61, 200, 1000, 1234])
def test_windows_fill_the_warmup(warmup):
    assert sum(plan_windows(warmup, True)) == sum(plan_windows(warmup, False)) == warmup


COVARIANCE = np.array([[1.0, 0.95, 0.0], [0.95, 1.0, 0.1], [0.0, 0.1, 1.0]]) * np.outer(*[[1e-3, 1e3, 1.0]] * 2)
CENTRE, SPREAD = np.array([0.1, -4e4, 2.0]), np.sqrt(np.diag(COVARIANCE))


def log_normal_in_last(p):
    """A Gaussian in unconstrained coordinates."""
    gap = jnp.append(p["w"], jnp.log(p["s"])) - CENTRE
    return -gap @ np.linalg.inv(COVARIANCE) @ gap / 2 - jnp.log(p["s"])


@pytest.mark.parametrize("method", ["laplace", "vi"])
def test_approximations_are_exact_for_a_gaussian(method):
    posterior = jp.sample(prior_only({"w": jp.real(2), "s": jp.positive()}, log_normal_in_last), method=method)
    free = np.concatenate([posterior.draws["w"], np.log(posterior.draws["s"])[..., None]], axis=-1)
    agrees(free, CENTRE, SPREAD)
    assert np.corrcoef(free.reshape(-1, 3).T)[0, 1] == pytest.approx(0.95, abs=0.01)
    assert posterior.pareto_k < 0.5
    assert "Pareto k" in posterior.summary()


def test_mean_field_is_too_narrow_on_a_ridge_and_says_so():
    model = prior_only({"w": jp.real(2), "s": jp.positive()}, log_normal_in_last)
    with pytest.warns(jp.FitWarning, match=r"makes w\[0\], w\[1\] too narrow.*Pareto k"):
        posterior = jp.sample(model, method="vi", family="mean-field")
    close(posterior.mean["w"] / SPREAD[:2] - CENTRE[:2] / SPREAD[:2], 0, 0.1)
    np.testing.assert_allclose(posterior.sd["w"], np.diag(np.linalg.inv(COVARIANCE))[:2] ** -0.5, rtol=0.1)


def test_vi_finds_its_optimum_far_from_the_start_with_no_smooth_mode():
    model = prior_only({"w": jp.real()}, lambda p: logpdf.laplace(p["w"], 500.0, 0.1))
    with pytest.warns(jp.FitWarning, match="^The approximation is poor"):  # a Gaussian's tails are too light
        posterior = jp.sample(model, method="vi", draws=5000)
    # KL(q, Laplace) is least at a deviation of scale * sqrt(pi / 2). Three times the stopping rule's tolerance:
    assert posterior.mean["w"] == pytest.approx(500, abs=0.09 * 0.125)
    assert posterior.sd["w"] == pytest.approx(0.1 * np.sqrt(np.pi / 2), rel=0.09)
    with pytest.raises(jp.InputError, match="needs a smooth mode"):
        jp.sample(model, method="laplace")
