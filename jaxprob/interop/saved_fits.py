"""A fit in a file: no training data, no pickle, and nothing that runs."""

import dataclasses
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax

from jaxprob.errors import InputError
from jaxprob.files import read_bytes, write_atomically
from jaxprob.interop.records import Kind, Reader, Unsaveable, Writer, fields_of, is_plain
from jaxprob.interop.saved_models import MODEL_KINDS, SavedModel, restore
from jaxprob.model import Model, require_model
from jaxprob.parameters import domains
from jaxprob.parameters.specs import Spec
from jaxprob.parameters.structure import Leaf, Structure
from jaxprob.results.batch import BatchFit, PathFit
from jaxprob.results.bootstrap import BootstrapFit
from jaxprob.results.elements import Elements
from jaxprob.results.fit import Fit
from jaxprob.version import __version__

FORMAT, VERSION = "jaxprob fit", 1
_INDEX, _ARRAYS = "fit.json", "arrays.bin"
_LEFT_OUT = ("profiler", "point")  # they serve refits, which need the data
_DOMAINS = domains.Domain, domains.Simplex, domains.Ordered, domains.Covariance, domains.Correlation
_DAMAGE = KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError, OverflowError


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    writer = Writer(_kinds(fit.coding is not None))
    try:
        root = writer.write(fit)
    except Unsaveable as error:
        raise InputError(f"This fit cannot be saved, as it holds a {error}, which is not plain data.") from None
    index = {
        "format": FORMAT,
        "version": VERSION,
        "jaxprob": __version__,
        "has_formulas": fit.coding is not None,
    }
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_INDEX, json.dumps(index | {"fit": root, "records": writer.records}, allow_nan=False))
        archive.writestr(_ARRAYS, writer.block)
    write_atomically(Path(path), stream.getvalue())


def load(path: str | os.PathLike[str], model: Model | None = None) -> Any:
    """Read what `fit.save(path)` wrote. No code in the file is run.

    A built-in model is made again. Any other is needed as `model` to predict, as is one whose formula calls your own
    functions; without it the fit still has its estimates, errors, intervals and summary.

    Raises:
        InputError: if the file is damaged, is no saved fit, comes from a newer format, or is of another model.
    """
    if model is not None:
        require_model(model)
    index, block = _open(Path(path))
    try:
        reader = Reader(_kinds(index["has_formulas"]), index["records"], block)
        fit, fits = reader.read(index["fit"]), [record for record in reader.records if isinstance(record, Fit)]
        if fit not in fits or fit.elements.values.shape[-1] != fit.structure.size:
            raise ValueError("it holds no whole fit")
        model, coding = restore(fit.model, fit.coding, fit.structure, model)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or holds something that jaxprob {__version__} does not know "
            f"({type(error).__name__}: {error}). It says that jaxprob {index.get('jaxprob')} wrote it."
        ) from None
    for one in fits:  # members and starts too
        vars(one).update(model=model, coding=coding, structure=fit.structure)
    return fit


def _open(path: Path) -> tuple[dict[str, Any], bytes]:
    content = read_bytes(path)
    foreign = InputError(f"{path} is not a file that fit.save wrote.")
    if not b"PK\x03\x04".startswith(content[:4]):
        raise foreign
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            index = json.loads(archive.read(_INDEX)) if _INDEX in archive.namelist() else None
            if not isinstance(index, dict) or index.get("format") != FORMAT:
                raise foreign
            if index["version"] > VERSION:
                raise InputError(
                    f"{path} has format {index['version']}, from jaxprob {index.get('jaxprob')}, and this jaxprob "
                    f"reads up to format {VERSION}. Upgrade jaxprob."
                )
            return index, archive.read(_ARRAYS)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *_DAMAGE) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from None


def _kinds(has_formulas: bool) -> dict[str, Kind]:
    """Every class that a file may hold. The names are part of the format."""
    plain: list[type] = [Elements, Leaf, Spec, *_DOMAINS]
    kinds = {
        **MODEL_KINDS,
        **{cls.__name__: Kind(cls, _fit_fields, cls) for cls in (Fit, BatchFit, PathFit, BootstrapFit)},
        "Model": Kind(Model, lambda model: fields_of(SavedModel.of(model)), SavedModel),
        "Structure": Kind(Structure, _structure_fields, _to_structure),
    }
    if has_formulas:
        from jaxprob.formulas.coding import Coding
        from jaxprob.formulas.parts import Design, Factor, Values
        from jaxprob.formulas.variables import Variable

        plain += [Design, Factor, Values, Variable]
        kinds["Coding"] = Kind(Coding, _coding_fields, Coding)
    return kinds | {cls.__name__: Kind(cls, fields_of, cls) for cls in plain}


def _fit_fields(fit: Fit) -> dict[str, Any]:
    return {name: value for name, value in fields_of(fit).items() if name not in _LEFT_OUT}


def _coding_fields(coding: Any) -> dict[str, Any]:
    constants = {name: value for name, value in coding.context.items() if is_plain(value)}
    return fields_of(dataclasses.replace(coding, context=constants))


def _structure_fields(structure: Structure) -> dict[str, Any]:
    """Each pytree with 0 at its leaves. One of the user's own classes becomes a list."""
    trees = {}
    for name, tree in structure.trees.items():
        leaves = [0] * tree.num_leaves
        trees[name] = tree.unflatten(leaves) if _has_plain_nodes(tree) else leaves
    return {"leaves": structure.leaves, "trees": trees}


def _has_plain_nodes(tree: Any) -> bool:
    node = tree.node_data()
    return node is None or (node[0] in (dict, list, tuple, type(None)) and all(map(_has_plain_nodes, tree.children())))


def _to_structure(leaves: list[Leaf], trees: dict[str, Any]) -> Structure:
    structure = Structure({}, {})
    structure.leaves, structure.size = leaves, sum(leaf.spec.init.size for leaf in leaves)
    structure.trees = {name: jax.tree.structure(tree) for name, tree in trees.items()}
    return structure
