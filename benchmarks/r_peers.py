"""Peers in R. Each script times its own call, so that starting R and passing the data do not count."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Timed

PREAMBLE = """
a <- commandArgs(TRUE)
read <- function(name) { path <- file.path(a[1], name); readBin(path, "double", file.size(path) / 8) }
answer <- function(seconds, values) writeBin(c(seconds, as.vector(values)), file.path(a[1], "answer"))
"""


def run_r(script, data, *arguments):
    """In the script, `read(name)` gives an entry row by row, `a[-1]` the arguments, and `answer` returns."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in data.items():
            np.asarray(values, float).tofile(Path(folder, name))
        Path(folder, "fit.R").write_text(PREAMBLE + script)
        command = ["Rscript", Path(folder, "fit.R"), folder, *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)
        answer = np.fromfile(Path(folder, "answer"))
    return Timed(answer[0], answer[1:])
