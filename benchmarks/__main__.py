"""Run workloads beside their peers, and print the table: python -m benchmarks S1 S5"""

import argparse
import json
import os
import subprocess
import sys

import numpy as np

from benchmarks import batches, costs, features, formulas, hierarchies, large_data, paths, sampling, single_fits
from benchmarks.harness import measure

MODULES = single_fits, paths, batches, hierarchies, sampling, large_data, formulas, costs, features
USUAL = {row: workload for module in MODULES for row, workload in module.WORKLOADS.items()}
WORKLOADS = USUAL | batches.GPU_WORKLOADS | large_data.DISK_WORKLOADS


def run_alone(row: str, name: str, arguments: argparse.Namespace) -> dict[str, float] | None:
    # These settings hold OpenBLAS to older kernels, which would slow the NumPy-based peers.
    environment = {
        key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    environment["JAX_PLATFORMS"] = {"cpu": "cpu", "gpu": "cuda,cpu"}[arguments.device]
    options = [f"--{key}={getattr(arguments, key)}" for key in ("scale", "seed", "seconds")]
    command = [sys.executable, "-m", "benchmarks", row, f"--child={name}", *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        print(f"{name} failed: {(result.stderr.strip().splitlines() or ['killed'])[-1]}", file=sys.stderr)
        return None
    return json.loads(result.stdout.splitlines()[-1])


def report(row: str, arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[row]
    names = [name for name in workload.contestants if arguments.only is None or arguments.only in name]
    results = {name: result for name in names if (result := run_alone(row, name, arguments))}
    if not results:
        sys.exit(f"Nothing ran for {row}.")
    best = np.min([result["loss"] for result in results.values()], axis=0)
    excess = {name: np.max(np.subtract(result["loss"], best)) for name, result in results.items()}
    counts = {name: excess[name] <= workload.tolerance for name in results}
    peers = [result for name, result in results.items() if counts[name] and not name.startswith("jaxprob")]
    print(
        f"\n### {row}: {workload.title}\n\nTarget: {workload.target}. {' '.join(workload.notes)}".rstrip(), end="\n\n"
    )
    print(
        "| | later calls | ratio | first call | ratio | extra memory | loss above best |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for name, result in results.items():
        cells = [name]
        for call in ("later", "first"):
            is_compared = peers and counts[name] and name.startswith("jaxprob")
            cells += [
                f"{result[call]:.3g} s",
                f"**{min(p[call] for p in peers) / result[call]:.2f}x**" if is_compared else "",
            ]
        cells += [
            f"{result['memory'] / 1e6:.0f} MB",
            f"{excess[name]:.1g}" + ("" if counts[name] else " (too far)"),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all but S12 and parquet by default")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows or fits")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to repeat later calls")
    parser.add_argument("--only", help="run only contestants with this in their name")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="where JAX runs")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(WORKLOADS):
        parser.error(f"no such row: {', '.join(unknown)}")
    for row in arguments.rows or USUAL:
        if arguments.child:
            print(
                json.dumps(measure(WORKLOADS[row], arguments.child, arguments.scale, arguments.seed, arguments.seconds))
            )
        else:
            report(row, arguments)


if __name__ == "__main__":
    main()
