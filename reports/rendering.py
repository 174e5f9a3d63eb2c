"""A document as HTML and as PDF. Its text reaches both as data, so none can become markup."""

import base64
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import is_dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import jinja2
import typst
from markupsafe import Markup

from audit.results.store import CSV, PDF
from audit.text import printable
from reports.document import Link, Part, Picture, anchor_of


def render_html(parts: Sequence[Part], folder: Path) -> bytes:
    """Links are relative to the `folder` that the page is for, so that they hold when all is moved together."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": lambda share: f"{share:.2%}", "data_url": _data_url, "with_options": _with_options}
    templates.filters["href"] = lambda path: quote(
        os.fsencode(Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix())
    )
    templates.globals |= {"anchor_of": anchor_of, "PDF": PDF, "CSV": CSV}
    script = (files("reports") / "templates" / "gallery.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = templates.get_template("report.html").render(parts=parts, script=Markup(script), script_hash=script_hash)
    return page.encode()


def _with_options(text: str) -> Markup:
    """The text, with each option's name kept on one line."""
    pieces = re.split(r"(?<!\S)(--[a-z][a-z-]{1,20})\b", printable(text))
    return Markup().join(Markup("<code>%s</code>") % piece if at % 2 else piece for at, piece in enumerate(pieces))


def _data_url(picture: Picture) -> Markup:
    return Markup(f"data:image/png;base64,{base64.b64encode(picture.png).decode()}")


def render_pdf(parts: Sequence[Part]) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "document.json").write_text(json.dumps(_plain(list(parts), root)), encoding="utf-8")
        (root / "report.typ").write_bytes((files("reports") / "templates" / "report.typ").read_bytes())
        return typst.compile(str(root / "report.typ"), root=scratch)


def _plain(value: object, root: Path) -> object:
    """As JSON values. A picture becomes a file."""
    if isinstance(value, Picture):
        (root / (name := hashlib.sha256(value.preview).hexdigest())).write_bytes(value.preview)
        return {"caption": value.caption, "file": name}
    if isinstance(value, Link):
        return printable(value.text)
    if is_dataclass(value):
        return {name: _plain(field, root) for name, field in vars(value).items()}
    if isinstance(value, list | tuple):
        return [_plain(item, root) for item in value]
    return printable(value) if isinstance(value, str) else value
