"""S1 to S6: one fit at a time. Every answer is a flat vector, with the intercept after the coefficients."""

import warnings

import numpy as np
from scipy.special import logsumexp

from benchmarks import data as simulated
from benchmarks.harness import Workload


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def flat(fit, *names):
    """Reads the standard errors too, so that they are part of the time."""
    assert fit.stderr
    return np.concatenate([np.ravel(fit.params[name]) for name in names])


def ours(build, *names, driver="mle_estimate", options=lambda jp: {}):
    def contestant(data):
        import jaxprob as jp

        model, chosen = build(jp, data), options(jp)
        return lambda: flat(getattr(jp, driver)(model, data, **chosen), *names)

    return contestant


def jax_float64():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def by_bfgs(tol, max_steps):
    """This and the next two import a library, which is not timed, and return a function of a loss and a start."""
    import optimistix

    solver, options = optimistix.BFGS(tol, tol), {"max_steps": max_steps, "throw": False}
    return lambda loss, start: optimistix.minimise(lambda x, _: loss(x), solver, start, **options).value


def by_newton(tol):
    """Undamped Newton steps to a root of the gradient, which is safe only for a loss as tame as the logistic."""
    import jax
    import lineax
    import optimistix

    solver = optimistix.Newton(tol, tol, linear_solver=lineax.Cholesky())
    options = {"max_steps": 50, "throw": False, "tags": frozenset({lineax.positive_semidefinite_tag})}
    return lambda loss, start: optimistix.root_find(lambda x, _: jax.grad(loss)(x), solver, start, **options).value


def by_numpyro():
    """NumPyro's BFGS, with the loss as a factor."""
    import jax
    import numpyro

    def minimise(loss, start):
        def model():
            numpyro.factor("rows", -loss(numpyro.param("x", start)))

        svi = numpyro.infer.SVI(model, lambda: None, numpyro.optim.Minimize(), numpyro.infer.Trace_ELBO())
        return svi.get_params(svi.update(svi.init(jax.random.key(0)))[0])["x"]

    return minimise


def with_covariance(minimise, loss, size):
    """A function of the data that gives the estimate and the inverse Hessian there."""
    jax = jax_float64()

    def fit(data):
        def bound(x):
            return loss(data, x, jax.numpy)

        x = minimise(bound, jax.numpy.zeros(size))
        return x, jax.numpy.linalg.inv(jax.hessian(bound)(x))

    return fit


def in_one_jit(loss, size, method=lambda: by_bfgs(1e-9, 5000)):
    def contestant(data):
        jax = jax_float64()
        fit = jax.jit(with_covariance(method(), loss, size(data)))
        return lambda: np.asarray(jax.block_until_ready(fit(data))[0])

    return contestant


def logistic_loss(data, x, xp=np):
    predictor = data["X"] @ x[:-1] + x[-1]
    return xp.sum(xp.logaddexp(0, predictor) - data["y"] * predictor)


def logistic_by_hand(jp, data):
    def log_likelihood(params, data):
        return jp.logpdf.bernoulli_logit(data["y"], data["X"] @ params["w"] + params["b"])

    return jp.Model(log_likelihood, {"w": jp.real(data["X"].shape[1]), "b": jp.real()})


def logistic_glum(data):
    from glum import GeneralizedLinearRegressor

    def call():
        fit = GeneralizedLinearRegressor(family="binomial", alpha=0).fit(data["X"], data["y"])
        fit.std_errors(data["X"], data["y"], robust=False)
        return np.append(fit.coef_, fit.intercept_)

    return call


def logistic_sklearn(data):
    from sklearn.linear_model import LogisticRegression

    def call():
        fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-5).fit(data["X"], data["y"])
        return np.append(fit.coef_, fit.intercept_)

    return call


def logistic_statsmodels(data):
    from statsmodels.discrete.discrete_model import Logit

    x = with_ones(data["X"])

    def call():
        fit = Logit(data["y"], x, check_rank=False, hasconst=True).fit(disp=0)
        return (fit.params, fit.bse)[0]

    return call


def weibull_rows(data, x, xp):
    """The accelerated-failure-time form; the last of `x` is the log of the shape."""
    log_time = xp.log(data["time"])
    z = xp.exp(x[-1]) * (log_time - data["X"] @ x[:-2] - x[-2])
    return data["event"] * (x[-1] + z - log_time) - xp.exp(z)


def weibull_loss(data, x, xp=np):
    return -xp.sum(weibull_rows(data, x, xp))


def weibull_by_hand(jp, data):
    import jax.numpy as jnp

    return jp.Model(lambda params, data: weibull_rows(data, params["x"], jnp), {"x": jp.real(data["X"].shape[1] + 2)})


def weibull_with_logpdf(data):
    import jax.numpy as jnp

    import jaxprob as jp

    def log_likelihood(params, data):
        arguments = data["time"], params["shape"], jnp.exp(data["X"] @ params["w"] + params["b"])
        return jnp.where(data["event"] == 1, jp.logpdf.weibull(*arguments), jp.logpdf.weibull_logsf(*arguments))

    model = jp.Model(log_likelihood, {"w": jp.real(data["X"].shape[1]), "b": jp.real(), "shape": jp.positive()})

    def call():
        x = flat(jp.mle_estimate(model, data), "w", "b", "shape")
        return np.append(x[:-1], np.log(x[-1]))

    return call


def weibull_on_jax(minimise):
    def contestant(data):
        jax = jax_float64()
        both = jax.jit(jax.value_and_grad(lambda x, data: weibull_loss(data, x, jax.numpy)))
        hessian = jax.jit(jax.hessian(lambda x, data: weibull_loss(data, x, jax.numpy)))

        def call():
            placed = jax.device_put(data)
            x = minimise(lambda x: jax.device_get(both(np.asarray(x), placed)), np.zeros(data["X"].shape[1] + 2))
            return (x, np.linalg.inv(hessian(x, placed)))[0]

        return call

    return contestant


def by_scipy(both, start):
    from scipy.optimize import minimize

    with warnings.catch_warnings(action="ignore"):
        return minimize(both, start, jac=True, method="BFGS", options={"gtol": 1.0}).x


def by_iminuit(both, start):
    from iminuit import Minuit

    minuit = Minuit(lambda x: both(x)[0], start, grad=lambda x: both(x)[1])
    minuit.errordef, minuit.strategy, minuit.errors = Minuit.LIKELIHOOD, 0, 1e-3
    return np.array(minuit.migrad().values)


def softmax_loss(data, x):
    table = x.reshape(data["X"].shape[1] + 1, -1)
    logits = data["X"] @ table[:-1] + table[-1]
    return np.sum(logsumexp(logits, axis=1) - logits[np.arange(len(logits)), data["y"]]) + np.sum(table[:-1] ** 2) / 2


def softmax_sklearn(solver, tol):
    def contestant(data):
        from sklearn.linear_model import LogisticRegression

        def call():
            fit = LogisticRegression(C=1.0, solver=solver, tol=tol, max_iter=2000).fit(data["X"], data["y"])
            return np.append(fit.coef_.T, fit.intercept_)

        return call

    return contestant


def ridge_loss(data, x):
    return (np.sum((data["y"] - data["X"] @ x[:-1] - x[-1]) ** 2) + np.sum(x[:-1] ** 2)) / 2


def ridge_by_hand(jp, data):
    return jp.Model(
        lambda params, data: -((data["y"] - data["X"] @ params["w"] - params["b"]) ** 2) / 2,
        {"w": jp.real(data["X"].shape[1]), "b": jp.real()},
        lambda params: -(params["w"] ** 2) / 2,
    )


def ridge_sklearn(data):
    from sklearn.linear_model import Ridge

    def call():
        fit = Ridge(alpha=1.0, solver="cholesky").fit(data["X"], data["y"])
        return np.append(fit.coef_, fit.intercept_)

    return call


def sgd_sklearn(data):
    from sklearn.linear_model import SGDClassifier

    def call():
        options = {"learning_rate": "constant", "eta0": 0.003, "average": len(data["y"])}  # its best of those tried
        fit = SGDClassifier("log_loss", penalty=None, max_iter=5, tol=None, random_state=0, **options)
        fit.fit(data["X"], data["y"])
        return np.append(fit.coef_, fit.intercept_)

    return call


def sgd_sklearn_plain(data):
    from sklearn.linear_model import SGDClassifier

    def call():
        fit = SGDClassifier("log_loss", penalty=None, max_iter=5, tol=None, learning_rate="constant", eta0=0.001)
        fit.fit(data["X"], data["y"])
        return np.append(fit.coef_, fit.intercept_)

    return call


def sgd_one_row(data):
    def options(jp):
        return {"solver": jp.solvers.SGD(0.001, 1, average=False, tol=None, max_steps=5 * len(data["y"])), "cov": None}

    return ours(logistic_by_hand, "w", "b", options=options)(data)


WORKLOADS = {
    "S1": Workload(
        "logistic, 1e6 x 50, raw units, with standard errors",
        "3x; first call 1x; extra memory under half of X (400 MB)",
        lambda scale, seed: simulated.logistic(1e6 * scale, 50, seed, raw=True),
        logistic_loss,
        {
            "jaxprob, built in": ours(lambda jp, _: jp.models.logistic_regression(), "w", "b"),
            "jaxprob, by hand": ours(logistic_by_hand, "w", "b"),
            "glum": logistic_glum,
            "scikit-learn, no errors": logistic_sklearn,
            "statsmodels": logistic_statsmodels,
        },
    ),
    "S2": Workload(
        "hand-written censored Weibull, 2e5 x 20, raw units, with standard errors",
        "4x",
        lambda scale, seed: simulated.survival(2e5 * scale, 20, seed),
        weibull_loss,
        {
            "jaxprob, the peers' function": ours(weibull_by_hand, "x"),
            "jaxprob, with logpdf": weibull_with_logpdf,
            "SciPy BFGS on JAX": weibull_on_jax(by_scipy),
            "optimistix": in_one_jit(weibull_loss, lambda data: data["X"].shape[1] + 2),
            "iminuit on JAX": weibull_on_jax(by_iminuit),
        },
    ),
    "S3": Workload(
        "softmax, 1e5 x 50, 10 classes, Normal prior, `cov=None`",
        "2x",
        lambda scale, seed: simulated.classes(1e5 * scale, 50, 10, seed),
        softmax_loss,
        {
            "jaxprob": ours(
                lambda jp, _: jp.models.softmax_regression(prior=jp.priors.Normal(1.0)),
                *("w", "b"),
                driver="map_estimate",
                options=lambda jp: {"cov": None},
            ),
            "scikit-learn newton-cg": softmax_sklearn("newton-cg", 1e-5),
            "scikit-learn lbfgs": softmax_sklearn("lbfgs", 3e-6),
        },
    ),
    "S4": Workload(
        "ridge, 1e6 x 50",
        "1.5x",
        lambda scale, seed: simulated.linear(1e6 * scale, 50, seed),
        ridge_loss,
        {
            "jaxprob, built in": ours(lambda jp, _: jp.models.ridge(1.0), "w", "b", driver="map_estimate"),
            "jaxprob, by hand": ours(ridge_by_hand, "w", "b", driver="map_estimate"),
            "scikit-learn, no errors": ridge_sklearn,
        },
    ),
    "S5": Workload(
        "hand-written logistic, 200 x 5, with standard errors",
        "first call 1.5x of optimistix; later calls 0.1x of statsmodels",
        lambda scale, seed: simulated.logistic(200 * scale, 5, seed, raw=False),
        logistic_loss,
        {
            "jaxprob": ours(logistic_by_hand, "w", "b"),
            "statsmodels": logistic_statsmodels,
            "optimistix": in_one_jit(logistic_loss, lambda data: 6),
        },
    ),
    "S6a": Workload(
        "1e6 one-row SGD steps, logistic, 2e5 x 50",
        "1x",
        lambda scale, seed: simulated.logistic(2e5 * scale, 50, seed, raw=False),
        logistic_loss,
        {"jaxprob": sgd_one_row, "scikit-learn": sgd_sklearn_plain},
        tolerance=np.inf,
        notes=["Both stop at the noise floor of the same constant step."],
    ),
    "S6b": Workload(
        "default `SGD()`, logistic, 2e5 x 50",
        "2x, to the peer's objective or better",
        lambda scale, seed: simulated.logistic(2e5 * scale, 50, seed, raw=False),
        logistic_loss,
        {
            "jaxprob": ours(logistic_by_hand, "w", "b", options=lambda jp: {"solver": jp.solvers.SGD()}),
            "scikit-learn, averaged": sgd_sklearn,
            "scikit-learn, plain": sgd_sklearn_plain,
        },
        tolerance=np.inf,
        notes=["The peers make five passes, and count however far from the optimum they stop."],
    ),
}
