"""Precision, the cache of compiled code, and the threads that run it."""

import contextlib
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.data.sparse import Triplets
from jaxprob.errors import InputError

CACHE_SIZE = 128  # executables; each holds around a megabyte
ACCELERATOR_THREADS = 4  # some prepare work or collect results while another's kernel runs

_LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd triangular_solve tridiagonal
    tridiagonal_solve""".split()  # noqa: SIM905
)

T = TypeVar("T")
R = TypeVar("R")

_executables: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()
_tracing = threading.RLock()  # threads would only take turns at it, and each would start to compile later


def to_dtype(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if dtype is not None and np.dtype(dtype) in (np.float32, np.float64):
            return np.dtype(dtype)
    raise InputError(f'dtype must be "float64" or "float32", not {dtype!r}.')


@contextlib.contextmanager
def precision(dtype: np.dtype) -> Iterator[None]:
    """Compute in `dtype` on this thread, leaving JAX's global settings alone.

    Non-finite values are data to a solver, so NumPy does not warn of them here.
    """
    with jax.enable_x64(bool(dtype == np.float64)), jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined,unused-ignore]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    return bool(default_device().platform == "cpu")


def room_on(device: Any) -> float:
    """The bytes of data that may stay on a device, or on the default one; 0 for a CPU, which reads them in place."""
    device = device or default_device()
    return 0.0 if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 0) / 2


def compiled(
    key: Hashable, function: Callable[..., Any], *arguments: Any, effort: str = "full", unfused: bool = False
) -> Any:
    """`function` compiled for arguments like these. `key` must cover all that it reads besides them.

    Only the executable is kept: a cached jaxpr would keep the user's arrays alive. `effort` is "full",
    "lean" where compiling costs as much as running, or "least" where it dominates. `unfused` has each value
    computed once: XLA otherwise repeats cheap arithmetic in several kernels, which may round it differently.
    """
    if any(isinstance(part, Triplets) for part in jax.tree.leaves(arguments, lambda part: isinstance(part, Triplets))):
        # Other rows of a sparse matrix have another number of elements, and so other code.
        def dispatch(*given: Any) -> Any:
            return _compiled(key, function, given, effort, unfused)(*given)

        vars(dispatch)["out_info"] = _compiled(key, function, arguments, effort, unfused).out_info
        return dispatch
    return _compiled(key, function, arguments, effort, unfused)


def _compiled(key: Hashable, function: Callable[..., Any], arguments: Any, effort: str, unfused: bool) -> Any:
    leaves, tree = jax.tree.flatten(arguments)
    signature = tuple([(leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves])
    key = key, tree, signature, default_device(), jax.dtypes.canonicalize_dtype(float), effort, unfused

    def build() -> Any:
        with _tracing:
            lowered = jax.jit(lambda *args: function(*args)).lower(*arguments)  # a new function, so no cached trace
        options: dict[str, Any] = {"xla_disable_hlo_passes": "fusion"} if unfused and on_cpu() else {}
        return _compile_quickly(lowered, options, effort) if effort != "full" and on_cpu() else lowered.compile(options)

    return _cached(key, build)


def jitted(key: Hashable, function: Callable[..., Any]) -> Any:
    """`function` under `jit`, for a caller's own transformations. It must hold none of the user's arrays."""
    return _cached(key, lambda: jax.jit(function))


def _cached(key: Hashable, build: Callable[[], Any]) -> Any:
    key = _Hashed(key)
    with _lock:
        if (executable := _executables.get(key)) is not None:
            _executables.move_to_end(key)
            return executable
    executable = build()
    with _lock:
        _executables[key] = executable
        if len(_executables) > CACHE_SIZE:
            _executables.popitem(last=False)
    return executable


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA to compile a loop of plain arithmetic into one CPU function. A hint: the result is the same.

    Otherwise each operation of each iteration is dispatched by itself, which costs more than a tiny step does.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    def hinted(*arguments: Any) -> Any:
        results = jax.jit(lambda *args: function(*args))(*arguments)
        return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")

    return hinted


def _compile_quickly(lowered: Any, options: dict[str, Any], effort: str) -> Any:
    options = {**options, "xla_backend_optimization_level": 0} if effort == "least" else options
    if "xla_disable_hlo_passes" in options:  # together with the next option, that miscompiles loops
        return lowered.compile(options)
    try:
        return lowered.compile({**options, "xla_cpu_use_fusion_emitters": False})
    except jax.errors.JaxRuntimeError:  # later versions of XLA have dropped this option
        return lowered.compile(options)


class _Hashed:
    """A large key that is hashed once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self.key == other.key


def needs_serial(operations: Iterable[str]) -> bool:
    """Whether only one kernel with these operations may run at a time.

    On a CPU, a batched LAPACK call waits for XLA's threads, which deadlocks once each of them is in such a call.
    """
    return not _LAPACK.isdisjoint(operations)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _thread_count(is_serial: bool) -> int:
    if on_cpu():
        return 1 if is_serial else core_count()
    return min(core_count(), max(ACCELERATOR_THREADS, jax.local_device_count()))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "jaxprob")


def in_parallel(
    function: Callable[[Sequence[T]], R], items: Sequence[T], dtype: np.dtype, is_serial: bool = False
) -> list[R]:
    """Call `function` on one run of `items` per core, and return the results in order."""
    count = min(len(items), _thread_count(is_serial))
    if count == 1:
        return [function(items)]
    runs = [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
    return list(_pool().map(_in_this_scope(function, dtype), runs))


def together(tasks: Sequence[Callable[[], R]], dtype: np.dtype) -> list[R]:
    """Compile several kernels at once, the slowest first: XLA does its part without Python's lock."""
    return [result for run in in_parallel(lambda run: [task() for task in run], tasks, dtype) for result in run]


def for_each(
    function: Callable[[T], int],
    items: Iterable[T],
    dtype: np.dtype,
    report: Callable[[int], None],
    is_serial: bool = False,
) -> None:
    """Call `function` on each item, on every core, and `report` the sum of what the calls return.

    An error or Ctrl-C stops the work after the calls that are running.
    """
    queue, lock, stop, done = iter(items), threading.Lock(), threading.Event(), [0]

    def work(_: None) -> None:
        while not stop.is_set():
            with lock:
                item = next(queue, None)
            if item is None:
                return
            amount = function(item)
            with lock:
                done[0] += amount

    futures = [_pool().submit(_in_this_scope(work, dtype), None) for _ in range(_thread_count(is_serial))]
    try:
        while True:
            finished, running = wait(futures, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            report(done[0])
            if not running:
                return
    finally:
        stop.set()


def _in_this_scope(function: Callable[[T], R], dtype: np.dtype) -> Callable[[T], R]:
    device = jax.config.jax_default_device  # type: ignore[attr-defined,unused-ignore]

    def call(argument: T) -> R:
        with precision(dtype), jax.default_device(device):  # both are per thread
            return function(argument)

    return call


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def single_threaded_blas() -> contextlib.AbstractContextManager[Any]:
    """BLAS threads spin after each call, which takes the cores from the threads that run row blocks."""
    return _blas().limit(limits=1, user_api="blas")
