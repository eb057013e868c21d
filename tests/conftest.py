import gc

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)  # for meshes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """JAX's caches grow to millions of objects, which every full collection would visit."""
    yield
    gc.collect()
    gc.freeze()
