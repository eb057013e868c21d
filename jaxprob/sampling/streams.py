"""Random keys for the sampler's inner loops.

A NUTS transition derives keys at a dozen places. With JAX's own generator, each compiles to a loop of twenty rounds;
SplitMix64 (Steele, Lea and Flood, 2014) is two multiplications.
"""

import functools
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_GOLDEN = 0x9E3779B97F4A7C15
_SPLIT, _FOLD = 1 << 40, 1 << 41  # so that one key's bits, splits and folds come from separate stretches of its stream


def wrap_key(data: Array) -> Array:
    """A key from two uint32. Without 64-bit integers, as in float32, it is one of JAX's own."""
    has_64_bits = jax.dtypes.canonicalize_dtype(np.uint64) == np.uint64
    return jnp.asarray(jax.random.wrap_key_data(data, impl=_splitmix() if has_64_bits else "threefry2x32"))


def _outputs(key: Array, counts: Any) -> Array:
    """The outputs with these numbers of the stream that `key` seeds."""
    z = jax.lax.bitcast_convert_type(key, np.uint64) + counts * np.uint64(_GOLDEN)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))


def _counts(shape: tuple[int, ...], first: int) -> Array:
    return jnp.arange(prod(shape), dtype=np.uint64).reshape(shape) + np.uint64(first)


@functools.cache
def _splitmix() -> Any:
    from jax.extend.random import define_prng_impl

    def to_key(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, np.uint32)

    return define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: to_key(seed.astype(np.uint64)),
        split=lambda key, shape: to_key(_outputs(key, _counts(shape, _SPLIT))),
        fold_in=lambda key, data: to_key(_outputs(key, jnp.asarray(data, np.uint64) + np.uint64(_FOLD))),
        random_bits=lambda key, width, shape: _outputs(key, _counts(shape, 1)).astype(f"uint{width}"),
        name="splitmix64",
    )
