"""S11 and S12: many fits in one call. Every answer has a row per fit, with the intercept after the coefficients."""

import numpy as np
from scipy.special import expit, gammaln

from benchmarks import data as simulated
from benchmarks.harness import Workload
from benchmarks.single_fits import (
    by_bfgs,
    by_newton,
    by_numpyro,
    in_one_jit,
    jax_float64,
    logistic_by_hand,
    logistic_loss,
    ours,
    with_covariance,
    with_ones,
)

D = 5


def logistic_data(fits, seed):
    x, predictor, random = simulated.features(int(fits) * 200, D, seed, raw=False)
    return {"X": x.reshape(-1, 200, D), "y": (random.random(len(x)) < expit(predictor)).astype(float).reshape(-1, 200)}


def count_data(fits, seed):
    x, predictor, random = simulated.features(200, D, seed, raw=False)
    return {
        "X": x,
        "y": random.negative_binomial(3, 3 / (3 + np.exp(1.5 + predictor / 2)), (int(fits), 200)).astype(float),
    }


def ragged_data(groups, seed):
    sizes = np.round(np.exp(np.random.default_rng(seed).uniform(np.log(100), np.log(1000), int(groups)))).astype(int)
    return {**simulated.logistic(sizes.sum(), D, seed, raw=False), "group": np.repeat(np.arange(len(sizes)), sizes)}


def padded(data):
    """Ragged groups as a peer needs them: all as long as the longest, with a mask."""
    sizes = np.bincount(data["group"])
    mask = np.arange(sizes.max()) < sizes[:, None]
    rows = (np.cumsum(sizes) - sizes)[:, None] + np.arange(sizes.max()) * mask
    return {"X": data["X"][rows], "y": data["y"][rows], "mask": mask}


def logistic_member(data, x, xp=np):
    predictor = data["X"] @ x[:-1] + x[-1]
    return xp.sum((xp.logaddexp(0, predictor) - data["y"] * predictor) * data.get("mask", 1))


def count_member(data, x, xp=np):
    """The last of `x` is the log of the size."""
    log_gamma = gammaln if xp is np else jax_float64().scipy.special.gammaln
    predictor, size, y = data["X"] @ x[:-2] + x[-2], xp.exp(x[-1]), data["y"]
    total = xp.logaddexp(predictor, x[-1])
    return -xp.sum(log_gamma(y + size) - log_gamma(size) + size * (x[-1] - total) + y * (predictor - total))


def total_loss(member_loss, arrange=lambda data: data):
    """The sum over the first thousand fits, so that any one that is off by the tolerance shows."""

    def loss(data, answers):
        jax_float64()  # or slicing would round data that are on the device
        data = {k: v if v.shape == (200, D) else np.asarray(v[:1000]) for k, v in arrange(data).items()}
        members = (
            {k: v if v.shape == (200, D) else v[i] for k, v in data.items()} for i in range(min(len(answers), 1000))
        )
        return float(sum(member_loss(member, x) for member, x in zip(members, answers, strict=False)))

    return loss


def placed(data):
    """On a GPU, the data start on the device."""
    import jax

    with jax.enable_x64(True):
        return data if jax.default_backend() == "cpu" else jax.block_until_ready(jax.device_put(data))


def ours_batched(build, marked="Xy", **options):
    def contestant(data):
        import jaxprob as jp

        model, data = build(jp), {k: jp.batched(v) if k in marked else v for k, v in placed(data).items()}

        def call():
            fit = jp.mle_estimate(model, data, **options)
            assert fit.stderr
            sizes = [np.log(fit.params["size"])] if "size" in fit.params else []
            return np.column_stack([fit.params["w"], fit.params["b"], *sizes])

        return call

    return contestant


def by_hand(jp):
    return logistic_by_hand(jp, {"X": np.empty((0, D))})


def counts_by_hand(jp):
    def log_likelihood(params, data):
        return jp.logpdf.negative_binomial_log(data["y"], data["X"] @ params["w"] + params["b"], params["size"])

    return jp.Model(log_likelihood, {"w": jp.real(D), "b": jp.real(), "size": jp.positive()})


def vmapped(member_loss, size, arrange=lambda data: data, method=lambda: by_bfgs(1e-5, 500)):
    def contestant(data):
        jax = jax_float64()
        fit = with_covariance(method(), member_loss, size)
        data = placed(data)
        axes = {name: None if values.shape == (200, D) else 0 for name, values in arrange(data).items()}
        fit_all = jax.jit(jax.vmap(fit, (axes,)))
        return lambda: np.asarray(jax.block_until_ready(fit_all(arrange(data)))[0])

    return contestant


def statsmodels_loop(members):
    def contestant(data):
        from statsmodels.discrete.discrete_model import Logit

        def one(x, y):
            fit = Logit(y, with_ones(x), check_rank=False, hasconst=True).fit(disp=0)
            return (fit.params, fit.bse)[0]

        return lambda: np.array([one(x, y) for x, y in members(data)])

    return contestant


def split_groups(data):
    edges = np.flatnonzero(np.diff(data["group"])) + 1
    return zip(np.split(data["X"], edges), np.split(data["y"], edges), strict=True)


WORKLOADS = {
    "S11": Workload(
        "10,000 logistic fits, 200 x 5, with standard errors",
        "10x; first call 2x",
        lambda scale, seed: logistic_data(1e4 * scale, seed),
        total_loss(logistic_member),
        {
            "jaxprob, built in": ours_batched(lambda jp: jp.models.logistic_regression()),
            "jaxprob, by hand": ours_batched(by_hand),
            "vmapped optimistix BFGS": vmapped(logistic_member, D + 1),
            "vmapped optimistix Newton": vmapped(logistic_member, D + 1, method=lambda: by_newton(1e-2)),
            "statsmodels loop": statsmodels_loop(lambda data: zip(data["X"], data["y"], strict=True)),
        },
    ),
    "S11b": Workload(
        "20,000 negative binomial regressions that share one 200 x 5 design",
        "10x",
        lambda scale, seed: count_data(2e4 * scale, seed),
        total_loss(count_member),
        {
            "jaxprob, by hand": ours_batched(counts_by_hand, "y"),
            "vmapped optimistix": vmapped(count_member, D + 2),
        },
    ),
    "S11c": Workload(
        "5,000 logistic fits to ragged groups of 100 to 1,000 rows",
        "10x",
        lambda scale, seed: ragged_data(5e3 * scale, seed),
        total_loss(logistic_member, padded),
        {
            "jaxprob, by hand": ours_batched(by_hand, "", by="group"),
            "vmapped optimistix": vmapped(logistic_member, D + 1, padded),
            "statsmodels loop": statsmodels_loop(split_groups),
        },
    ),
}
# Run only when named: they are sized for a GPU.
GPU_WORKLOADS = {
    "S12a": Workload(
        "logistic, 2e7 x 50, raw units, with standard errors, data on the device",
        "3x",
        lambda scale, seed: simulated.logistic_on_device((2e7 * scale,), 50, seed, raw=True),
        lambda data, x: float(logistic_loss(data, x, jax_float64().numpy)),
        {
            "jaxprob, built in": ours(lambda jp, _: jp.models.logistic_regression(), "w", "b"),
            "jaxprob, by hand": ours(logistic_by_hand, "w", "b"),
            "optimistix BFGS": in_one_jit(logistic_loss, lambda _: 51),
            "optimistix Newton": in_one_jit(logistic_loss, lambda _: 51, lambda: by_newton(1e-2)),
            "NumPyro": in_one_jit(logistic_loss, lambda _: 51, by_numpyro),
        },
    ),
    "S12b": Workload(
        "1e6 logistic fits, 200 x 5, with standard errors, data on the device",
        "3x; 2e6 fits a second on an H100",
        lambda scale, seed: simulated.logistic_on_device((1e6 * scale, 200), D, seed, raw=False),
        total_loss(logistic_member),
        {
            "jaxprob, built in": ours_batched(lambda jp: jp.models.logistic_regression()),
            "jaxprob, by hand": ours_batched(by_hand),
            "vmapped optimistix BFGS": vmapped(logistic_member, D + 1),
            "vmapped optimistix Newton": vmapped(logistic_member, D + 1, method=lambda: by_newton(1e-2)),
        },
    ),
}
