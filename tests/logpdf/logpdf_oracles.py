"""Textbook formulas in mpmath, and a comparison of value, gradient and Hessian against them."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from mpmath import exp, log, loggamma, pi, sqrt

TINY, HUGE, BELOW_ONE = 1e-70, 1e70, float(np.nextafter(1, 0))

# Second derivatives lose up to five digits to cancellation, in the normal tail at z = 15 for one.
RELATIVE = 1e-10
# A derivative that is zero, or nearly, is a difference of terms of order 1 to 1000.
ABSOLUTE = 1e-12


def derivatives(function, rows, constants=0, outer=jax.jacfwd, dtype="float64"):
    """(value, gradient, Hessian) at each row, in all but its first `constants` entries; compiled once."""

    def all_orders(row):
        def gradient(free):
            value, slope = jax.value_and_grad(lambda v: function(*row[:constants], *v))(free)
            return slope, (value, slope)

        hessian, (value, slope) = outer(gradient, has_aux=True)(row[constants:])
        return value, slope, hessian

    with jax.enable_x64(dtype == "float64"):
        return tuple(map(np.asarray, jax.jit(jax.vmap(all_orders))(jnp.asarray(np.array(rows, dtype)))))


def exact_derivatives(formula, row, constants=0):
    """The same by central differences, with enough digits that steps of 1e-15 (relative) are exact enough."""
    extreme = any(v == BELOW_ONE or (v != 0 and not 1e-12 < abs(v) < 1e12) for v in row)
    with mp.workdps(340 if extreme else 70):
        held, point = [mp.mpf(v) for v in row[:constants]], [mp.mpf(v) for v in row[constants:]]
        steps = [mp.mpf(1e-15) * (min(abs(v), abs(1 - v) or 1) or 1) for v in point]

        def at(*moves):
            moved = list(point)
            for index, sign in moves:
                moved[index] += sign * steps[index]
            return formula(*held, *moved)

        size, value = len(point), at()
        up, down = [at((i, 1)) for i in range(size)], [at((i, -1)) for i in range(size)]
        gradient = [float((up[i] - down[i]) / (2 * steps[i])) for i in range(size)]
        bends = [up[i] - 2 * value + down[i] for i in range(size)]
        hessian = np.diag([float(bends[i] / steps[i] ** 2) for i in range(size)])
        for i, j in itertools.combinations(range(size), 2):
            both = at((i, 1), (j, 1)) - 2 * value + at((i, -1), (j, -1))
            hessian[i, j] = hessian[j, i] = float((both - bends[i] - bends[j]) / (2 * steps[i] * steps[j]))
        return float(value), np.array(gradient), hessian


def assert_matches(function, formula, rows, constants=0, rtol=RELATIVE, atol=ABSOLUTE, **options):
    found = derivatives(function, rows, constants, **options)
    for index, row in enumerate(rows):
        expected = exact_derivatives(formula, row, constants)
        # Beside a slope of 1e70, a cross derivative of order 1 is below the rounding error.
        slopes = np.maximum.outer(abs(expected[1]), abs(expected[1]))
        scales = (1, 1, 1 + slopes * (1 - np.eye(len(slopes))))
        for order, (got, want, scale) in enumerate(zip(found, expected, scales, strict=True)):
            close = abs(got[index] - want) <= rtol * abs(want) + atol * scale
            assert np.all(close), f"derivative {order} at {row}: {got[index]}, not {want}"


def power(x, a):
    """a log(x), with 0 log(0) = 0. Just below x = 0 it is only ever used with a = 0."""
    return a * log(x) if a else 0


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def log_choose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def binomial(y, n, p):
    return log_choose(n, y) + power(p, y) + power(1 - p, n - y)


def binomial_logit(y, n, logit):
    return log_choose(n, y) - y * mp.log1p(exp(-logit)) - (n - y) * mp.log1p(exp(logit))


def beta_binomial(y, n, a, b):
    return log_choose(n, y) + log_beta(y + a, n - y + b) - log_beta(a, b)


def poisson(y, rate):
    return power(rate, y) - rate - loggamma(y + 1)


def negative_binomial(y, mean, size):
    return log_choose(y + size - 1, y) + size * log(size / (size + mean)) + power(mean / (size + mean), y)


def multinomial(counts, p):
    return loggamma(sum(counts) + 1) + sum(power(q, c) - loggamma(c + 1) for c, q in zip(counts, p, strict=True))


def softmax(logits):
    return [exp(v) / sum(map(exp, logits)) for v in logits]


def ordered_logistic(y, predictor, *cuts):
    lower, upper = [-mp.inf, *cuts, mp.inf][int(y) : int(y) + 2]
    sign = 1 if predictor > 0 else -1  # subtract the two small numbers, not the two near 1
    return log(sign * (1 / (1 + exp(sign * (predictor - upper))) - 1 / (1 + exp(sign * (predictor - lower)))))


def located(standard):
    """The log density of a location-scale family, from that of z."""
    return lambda x, loc, scale: standard((x - loc) / scale) - log(scale)


normal = located(lambda z: -z * z / 2 - log(2 * pi) / 2)
cauchy = located(lambda z: -log(pi * (1 + z * z)))


def student_t(x, df, loc, scale):
    return -(df + 1) / 2 * log(1 + ((x - loc) / scale) ** 2 / df) - log(scale * sqrt(df)) - log_beta(df / 2, 0.5)


def gev_intensity(x, loc, scale, shape):
    """-log of the CDF."""
    z = (x - loc) / scale
    return exp(-mp.log1p(shape * z) / shape) if shape else exp(-z)


def gev(x, loc, scale, shape):
    intensity = gev_intensity(x, loc, scale, shape)
    return (1 + shape) * log(intensity) - intensity - log(scale)


def gamma(x, shape, rate):
    return shape * log(rate) + power(x, shape - 1) - rate * x - loggamma(shape)


def weibull(x, shape, scale):
    return log(shape / scale) + power(x / scale, shape - 1) - (x / scale) ** shape


def beta(x, a, b):
    return power(x, a - 1) + power(1 - x, b - 1) - log_beta(a, b)
