"""One of two processes on loopback: python host.py PORT INDEX FOLDER. It prints a line for each step."""

import os
import sys
from pathlib import Path

import jax
import numpy as np

port, index, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{port}", 2, index, coordinator_bind_address=f"127.0.0.1:{port}")

from test_meshes import CASES, TABLE  # noqa: E402

import jaxprob as jp  # noqa: E402

mesh = jax.make_mesh((4,), ("rows",))
own = TABLE[:700] if index == 0 else TABLE[700:]
own.to_parquet(files := folder / f"{index}.parquet")
for name, (model, options) in CASES.items():
    jp.map_estimate(model, files if name == "lasso" else own, mesh=mesh, **options).save(folder / f"{name} {index}")

model, broken = CASES["lasso"][0], own.assign(x=np.where(own.index == 705, np.inf, own.x))
for data, options in ((broken, {}), (own, {"cov": ["observed", "?"][index]}), (own, {"fixed": {"scale": 1 + index}})):
    try:
        jp.map_estimate(model, data, mesh=mesh, **options)
    except jp.InputError as error:
        print(error, flush=True)

try:
    jp.mle_estimate(jp.Model(lambda p, data: -((data["x"] - p["m"] - index) ** 2), {"m": 0.0}), own, mesh=mesh)
except jp.InputError as error:
    print(error, flush=True)

if index == 1:
    os._exit(0)
try:
    jp.map_estimate(model, own, mesh=mesh)
except RuntimeError as error:
    print(str(error).splitlines()[0], flush=True)
os._exit(0)
