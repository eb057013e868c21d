"""Ten likelihoods from ten fields, in plain JAX and raw units. Each gives a model, seeded data and the truth."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special, stats
from scipy import stats as sp

import jaxprob as jp

rng = np.random.default_rng


def heckman(seed=0, n=600):
    d, r = rng(99), rng(seed)
    edu, age, kids = d.integers(8, 20, n), d.uniform(20, 60, n), d.poisson(1, n)
    X, Z = np.c_[np.ones(n), edu, age], np.c_[np.ones(n), edu, age, kids]
    t = {
        "beta": np.array([5000.0, 2000, 300]),
        "gamma": np.array([-0.5, 0.12, -0.005, -0.5]),
        "sigma": 9000.0,
        "rho": 0.5,
    }
    u, v = r.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n).T
    works = Z @ t["gamma"] + u > 0

    def log_likelihood(p, d):
        z, e = d["Z"] @ p["gamma"], (d["wage"] - d["X"] @ p["beta"]) / p["sigma"]
        seen = (
            stats.norm.logpdf(e)
            - jnp.log(p["sigma"])
            + stats.norm.logcdf((z + p["rho"] * e) / jnp.sqrt(1 - p["rho"] ** 2))
        )
        return jnp.where(d["works"], seen, stats.norm.logcdf(-z))

    specs = {"beta": jp.real(3), "gamma": jp.real(4), "sigma": jp.positive(), "rho": jp.interval(-1, 1)}
    return (
        jp.Model(log_likelihood, specs),
        {"X": X, "Z": Z, "works": works, "wage": works * (X @ t["beta"] + 9000 * v)},
        t,
    )


def hmm(seed=0, n=300):  # heart rate, resting and active
    r, s = rng(seed), [0]
    t = {"stay": np.array([0.95, 0.85]), "mu": np.array([65.0, 95]), "sd": np.array([6.0, 12])}
    for u in r.random(n - 1):
        s.append(s[-1] if u < t["stay"][s[-1]] else 1 - s[-1])

    def log_likelihood(p, d):
        a, b = p["stay"]
        logP = jnp.log(jnp.array([[a, 1 - a], [1 - b, b]]))

        def step(alpha, y):
            new = special.logsumexp(alpha[:, None] + logP, axis=0) + stats.norm.logpdf(y, p["mu"], p["sd"])
            c = special.logsumexp(new)
            return new - c, c

        return lax.scan(step, jnp.log(jnp.ones(2) / 2), d["y"])[1]

    return (
        jp.Model(log_likelihood, {"stay": jp.unit_interval(2), "mu": jp.ordered(2), "sd": jp.positive(2)}),
        {"y": r.normal(t["mu"][s], t["sd"][s])},
        t,
    )


def kalman(seed=0, n=200):  # a river's flow: AR(1) plus noise, in variances
    r, x = rng(seed), [0.0]
    t = {"mu": 900.0, "phi": 0.9, "q": 3000.0, "r": 15000.0}
    for e in r.normal(size=n - 1):
        x.append(0.9 * x[-1] + 3000**0.5 * e)

    def log_likelihood(p, d):
        def step(c, y):
            m, P = c
            S, v = P + p["r"], y - p["mu"] - m
            K = P / S
            return (p["phi"] * (m + K * v), p["phi"] ** 2 * P * (1 - K) + p["q"]), stats.norm.logpdf(v, 0, jnp.sqrt(S))

        return lax.scan(step, (0.0, p["q"] / (1 - p["phi"] ** 2)), d["y"])[1]

    specs = {"mu": jp.real(), "phi": jp.interval(-1, 1), "q": jp.positive(), "r": jp.positive()}
    return jp.Model(log_likelihood, specs), {"y": 900 + np.array(x) + r.normal(0, 15000**0.5, n)}, t


def irt(seed=0, n=400, k=8):  # 2PL, marginal over ability by Gauss-Hermite
    r = rng(seed)
    t = {"a": rng(99).uniform(0.8, 2, k), "b": np.linspace(-1.5, 1.5, k)}
    x, w = np.polynomial.hermite_e.hermegauss(21)

    def log_likelihood(p, d):
        eta = p["a"] * (x[:, None] - p["b"])
        each = d["Y"] @ jax.nn.log_sigmoid(eta).T + (1 - d["Y"]) @ jax.nn.log_sigmoid(-eta).T
        return special.logsumexp(each + np.log(w / w.sum()), axis=1)

    Y = (r.logistic(size=(n, k)) < t["a"] * (r.normal(size=(n, 1)) - t["b"])).astype(int)
    return jp.Model(log_likelihood, {"a": jp.positive(k), "b": jp.real(k)}), {"Y": Y}, t


def bradley_terry(seed=0, k=12):  # Elo points, team 0 held at 1500; home advantage and Davidson's ties
    r = rng(seed)
    home, away = np.tile(np.nonzero(1 - np.eye(k)), 3)
    t = {"elo": rng(99).normal(1500, 120, k - 1), "adv": 60.0, "tie": 0.6}

    def logits(p, h, a, xp):
        e = xp.concatenate([xp.array([1500.0]), p["elo"]])
        gap = (e[h] + p["adv"] - e[a]) * np.log(10) / 400
        return xp.stack([gap / 2, xp.log(p["tie"]) + 0 * gap, -gap / 2], 1)

    def log_likelihood(p, d):
        return jnp.take_along_axis(jax.nn.log_softmax(logits(p, d["home"], d["away"], jnp)), d["result"][:, None], 1)[
            :, 0
        ]

    result = (logits(t, home, away, np) + r.gumbel(size=(len(home), 3))).argmax(1)
    return (
        jp.Model(log_likelihood, {"elo": jp.real(k - 1), "adv": jp.real(), "tie": jp.positive()}),
        {"home": home, "away": away, "result": result},
        t,
    )


def psychometric(seed=0):  # two alternatives; the stimulus is a duration in ms
    x, t = np.linspace(20, 200, 10), {"threshold": 90.0, "width": 25.0, "lapse": 0.03}

    def log_likelihood(p, d):
        return stats.binom.logpmf(
            d["k"], d["n"], 0.5 + (0.5 - p["lapse"]) * stats.norm.cdf(d["x"], p["threshold"], p["width"])
        )

    k = rng(seed).binomial(60, 0.5 + 0.47 * sp.norm.cdf(x, 90, 25))
    return (
        jp.Model(log_likelihood, {"threshold": jp.real(), "width": jp.positive(), "lapse": jp.interval(0, 0.1)}),
        {"x": x, "n": np.full(10, 60), "k": k},
        t,
    )


def pk_ode(seed=0):  # one compartment, an oral dose of 320 mg; hours, litres, mg/L
    h, t = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24]), {"ka": 1.5, "cl": 2.8, "v": 32.0, "sigma": 0.1}

    def log_likelihood(p, d):
        def f(a, _, ka, ke):
            return jnp.array([-ka * a[0], ka * a[0] - ke * a[1]])

        a = odeint(f, jnp.array([320.0, 0]), jnp.concatenate([jnp.zeros(1), d["t"]]), p["ka"], p["cl"] / p["v"])
        return stats.norm.logpdf(jnp.log(d["conc"]), jnp.log(a[1:, 1] / p["v"]), p["sigma"])

    c = 10 * 1.5 / (1.5 - 0.0875) * (np.exp(-0.0875 * h) - np.exp(-1.5 * h))
    return (
        jp.Model(log_likelihood, {k: jp.positive() for k in t}),
        {"t": h, "conc": c * rng(seed).lognormal(0, 0.1, 10)},
        t,
    )


def gp(seed=0, n=60):  # elevation along a transect, in metres
    x, t = np.sort(rng(99).uniform(0, 5000, n)), {"mean": 350.0, "amp": 40.0, "length": 400.0, "noise": 8.0}

    def cov(p, x, xp):
        return p["amp"] ** 2 * xp.exp(-0.5 * ((x[:, None] - x) / p["length"]) ** 2) + p["noise"] ** 2 * xp.eye(len(x))

    def log_likelihood(p, d):
        return stats.multivariate_normal.logpdf(d["y"], jnp.full(len(d["y"]), p["mean"]), cov(p, d["x"], jnp))

    y = 350 + np.linalg.cholesky(cov(t, x, np)) @ rng(seed).normal(size=n)
    return (
        jp.Model(
            log_likelihood, {"mean": jp.real(), "amp": jp.positive(), "length": jp.positive(), "noise": jp.positive()}
        ),
        {"x": x, "y": y},
        t,
    )


def copula(seed=0, n=300):  # Clayton; a log-normal loss and a Weibull expense, in dollars
    r, t = rng(seed), {"mu": 9.0, "s": 1.2, "shape": 1.3, "scale": 4000.0, "theta": 2.0}
    u, v = (1 + r.exponential(size=(2, n)) / r.gamma(0.5, size=n)) ** -0.5

    def log_likelihood(p, d):
        lx, z, th = jnp.log(d["loss"]), d["expense"] / p["scale"], p["theta"]
        u, v = stats.norm.cdf(lx, p["mu"], p["s"]), 1 - jnp.exp(-(z ** p["shape"]))
        margins = (
            stats.norm.logpdf(lx, p["mu"], p["s"])
            - lx
            + jnp.log(p["shape"] / p["scale"])
            + (p["shape"] - 1) * jnp.log(z)
            - z ** p["shape"]
        )
        return margins + jnp.log1p(th) - (1 + th) * jnp.log(u * v) - (2 + 1 / th) * jnp.log(u**-th + v**-th - 1)

    specs = {
        "mu": jp.real(),
        "s": jp.positive(),
        "shape": jp.positive(),
        "scale": jp.positive(),
        "theta": jp.positive(),
    }
    return (
        jp.Model(log_likelihood, specs),
        {"loss": np.exp(9 + 1.2 * sp.norm.ppf(u)), "expense": 4000 * (-np.log1p(-v)) ** (1 / 1.3)},
        t,
    )


def unbinned(seed=0, n=1000):  # extended: a B meson's peak on an exponential, in MeV
    r, t = rng(seed), {"ns": 200.0, "nb": 800.0, "mass": 5280.0, "width": 20.0, "tau": 400.0}

    def log_likelihood(p, d):
        back = jnp.exp(-(d["m"] - 5000) / p["tau"]) / (p["tau"] * (1 - jnp.exp(-600 / p["tau"])))
        return (
            jnp.sum(jnp.log(p["ns"] * stats.norm.pdf(d["m"], p["mass"], p["width"]) + p["nb"] * back))
            - p["ns"]
            - p["nb"]
        )

    m = np.where(r.random(n) < 0.2, r.normal(5280, 20, n), 5000 - 400 * np.log1p(-r.random(n) * (1 - np.exp(-1.5))))
    specs = {
        "ns": jp.positive(),
        "nb": jp.positive(),
        "mass": jp.interval(5000, 5600),
        "width": jp.positive(),
        "tau": jp.positive(),
    }
    return jp.Model(log_likelihood, specs), {"m": m}, t


FIELDS = [heckman, hmm, kalman, irt, bradley_terry, psychometric, pk_ode, gp, copula, unbinned]
