"""Simulating data from a model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxprob.data.batched import Batched, batched, count_members, member_of
from jaxprob.data.table import Table
from jaxprob.errors import InputError, name_some, require_count
from jaxprob.model import Model, open_coding, require_model
from jaxprob.objective import runtime
from jaxprob.objective.evaluation import evaluate, marked_entries
from jaxprob.parameters.layout import list_changes
from jaxprob.parameters.specs import fit_shape
from jaxprob.parameters.structure import Structure

_SEED, _REPLICATE = "<seed>", "<replicate>"  # passed as values, so that new ones compile nothing


def simulate(
    model: Model, params: Mapping[str, Any], data: Any, replicates: int, seed: int = 0, *, first: int = 0
) -> dict[str, Any]:
    """`data` with the entries that `model.simulate` draws, each batched over `replicates`.

    Replicate `i` depends only on `seed` and `first + i`, so a large study can be simulated in parts. Values in
    `params` and entries of `data` may be batched too. A model with no design, such as a coin, takes its number of
    rows from the length of `data["y"]`. The outcome of a formula is returned under its own name there.

    >>> import jaxprob as jp
    >>> coins = jp.simulate(jp.models.bernoulli(), {"p": 0.3}, {"y": np.zeros(50)}, replicates=1000)
    >>> jp.mle_estimate(jp.models.bernoulli(), coins).params["p"].shape
    (1000,)
    """
    require_model(model)
    require_count("replicates", replicates)
    require_count("seed", seed, least=0)
    require_count("first", first, least=0)
    if (draw := model.simulate) is None:
        raise InputError("This model has no simulate function. Give it one: Model(..., simulate=...).")
    if count_members(params=params, data=data) not in (None, replicates):
        raise InputError(f"Batched values need one member for each of the {replicates} replicates.")
    whole = open_coding(model, data)
    coding = _without_absent_outcome(marked_entries(data, whole)[0], Table(data))
    table = Table(member_of(data, 0), model.classes).with_formulas(coding)
    declared, classes = _declare(model, params, table)
    structure = Structure(declared, {**(model.hyper or {}), _SEED: 0.0, _REPLICATE: 0.0})
    leaves: list[Any] = [leaf.spec.init if leaf.is_hyper else None for leaf in structure.leaves]
    leaves[-2:] = np.array(float(seed)), batched(np.arange(first, first + replicates, dtype=float))
    for key, i, element, value in list_changes(structure, "params", params):
        if element is not None:
            raise InputError(f"params[{key!r}] sets one element, but simulate takes whole parameters.")
        spec = structure.leaves[i].spec
        values = [fit_shape(member_of(value, 0), spec.shape, f"params[{key!r}]")]
        leaves[i] = values[0]
        if isinstance(value, Batched):
            leaves[i] = batched(np.asarray(value, float).reshape(replicates, -1) * np.ones(values[0].size))
            leaves[i] = batched(np.asarray(leaves[i]).reshape(replicates, *spec.shape))
            values = [np.asarray(leaves[i])] if spec.domain.elementwise else list(np.asarray(leaves[i]))
        if not all(map(spec.domain.contains, values)):
            raise InputError(f"params[{key!r}] must be {spec.domain.describe()}.")
    if unset := [leaf.path for leaf, values in zip(structure.leaves, leaves, strict=True) if values is None]:
        raise InputError(f"params needs a value for {name_some(map(repr, unset))}.")

    def draw_one(values: dict[str, Any], entries: Any) -> dict[str, Any]:
        key = jax.random.fold_in(jax.random.key(values.pop(_SEED).astype(int)), values.pop(_REPLICATE).astype("uint32"))
        drawn = draw(key, values, entries)
        if not isinstance(drawn, Mapping):
            raise InputError(f'simulate must return a dict of entries, such as {{"y": y}}, not {drawn!r:.80}.')
        return dict(drawn)

    given = {name: data[name] for name in table.given}
    if model.classes is not None and model.classes.entry in given.keys() - table.built:  # only its length can matter
        given[model.classes.entry] = np.zeros(len(member_of(given[model.classes.entry], 0)), int)
    with runtime.precision(np.dtype(float)):
        drawn = evaluate(draw_one, "simulate", structure, leaves, given, coding)
    if model.classes is not None and classes is not None and model.classes.entry in drawn:
        drawn[model.classes.entry] = classes[drawn[model.classes.entry].astype(np.intp, copy=False)]
    if whole is not None:  # what a formula would build goes where that formula finds it
        homes = {name: whole.source_of(name) if name in whole.parts else name for name in drawn}
        if unplaced := [name for name, home in homes.items() if home is None]:
            raise InputError(f"simulate draws {unplaced[0]!r}, which a formula builds. Draw its columns instead.")
        drawn = {homes[name]: values for name, values in drawn.items()}
    return {name: data[name] for name in table.given} | batched(drawn)


def _without_absent_outcome(coding: Any, table: Table) -> Any:
    is_absent = coding is not None and "y" in coding.parts and not all(name in table for name in coding.columns(["y"]))
    return coding.without("y") if is_absent else coding


def _declare(model: Model, params: Mapping[str, Any], table: Table) -> tuple[Mapping[str, Any], np.ndarray | None]:
    """The model's parameters and classes. Where they rest on an outcome that is yet to be drawn, those given."""
    coding = model.classes
    classes = None if coding is None or coding.values is None else np.array(list(coding.values))
    try:
        declared = model.params(table) if callable(model.params) else model.params
        if coding is not None and coding.entry in table:
            structure = Structure(declared, model.hyper or {})
            for key, i, _, value in list_changes(structure, "params", params):  # fails if y is only a placeholder
                fit_shape(member_of(value, 0), structure.leaves[i].spec.shape, key)
            classes = table.classes
        return declared, classes
    except InputError:
        return {name: value for name, value in member_of(params, 0).items() if name not in (model.hyper or {})}, classes
