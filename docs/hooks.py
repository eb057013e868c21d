"""What the manual's build needs beyond its configuration."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def on_files(files, config):
    for path in NOTEBOOKS.glob("*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    """In the repository the notebooks lie beside the manual, and in the site within it."""
    return markdown.replace("](../notebooks/", "](notebooks/")


class Docstrings(griffe.Extension):
    """Fits the package's source to the API reference."""

    def on_module_members(self, *, mod, **_):
        if mod.path == "jaxprob.estimate":  # a factory makes the drivers, so the source does not show them
            live = griffe.inspect("estimate", filepath=mod.filepath, parent=mod.parent)
            for name in ("mle_estimate", "map_estimate"):
                mod.set_member(name, live[name])

    def on_object(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(_to_markdown, obj.docstring.value.split("\n\n")))


def _to_markdown(paragraph):
    """Examples become code blocks, and the powers in a formula do not start bold text."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    return re.sub(r"(`[^`]*`)|(?<=\S)\*\*", lambda match: match[1] or r"\*\*", paragraph)
