import jax
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)  # for meshes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")
