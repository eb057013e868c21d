"""What the manual's build needs beyond its configuration."""

import inspect
import logging
import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import jaxprob

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def on_files(files, config):
    for path in NOTEBOOKS.glob("*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    """In the repository the notebooks lie beside the manual, and in the site within it."""
    return markdown.replace("](../notebooks/", "](notebooks/")


def on_post_build(config):
    """The reference silently skips a name that has no docstring, so check that all are there."""
    pages = "".join(page.read_text("utf-8") for page in Path(config.site_dir).glob("reference/*.html"))
    for module in (jaxprob, jaxprob.logpdf, jaxprob.models, jaxprob.plots, jaxprob.solvers):
        for name in module.__all__:
            if callable(getattr(module, name)) and f'id="{module.__name__}.{name}"' not in pages:
                logging.getLogger("mkdocs.hooks").warning(f"{module.__name__}.{name} is not in the API reference")


class Docstrings(griffe.Extension):
    """Fits the package's source to the API reference."""

    def on_module_members(self, *, mod, **_):
        """A factory makes the two drivers, so the source shows them only as assignments."""
        if mod.path == "jaxprob.estimate":
            for driver in (jaxprob.mle_estimate, jaxprob.map_estimate):
                source = textwrap.dedent(inspect.getsource(driver))
                (function,) = griffe.visit("estimate", mod.filepath, source, parent=mod.parent).functions.values()
                function.name = driver.__name__
                function.docstring = griffe.Docstring(driver.__doc__, parent=function, parser="google")
                mod.set_member(function.name, function)

    def on_object(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(_to_markdown, obj.docstring.value.split("\n\n")))


def _to_markdown(paragraph):
    """Examples become code blocks, names that share a line get one each, and a formula's powers start no bold text."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    paragraph = re.sub(r"(?m)^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", _one_line_each, paragraph)
    return re.sub(r"(`[^`]*`)|(?<=\S)\*\*", lambda match: match[1] or r"\*\*", paragraph)


def _one_line_each(match):
    return "\n".join(f"    {name}: {match[2]}" for name in match[1].split(", "))
