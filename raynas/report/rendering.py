"""Filling a template. A page loads nothing and runs no script, and users' names stay text."""

from typing import Any

import jinja2

from raynas.space.limits import format_quantity
from raynas.store.folder import Folder


def render(folder: Folder, template: str, **values: Any) -> str:
    """Fill the template, write it as the folder's `report.html`, and return where that is."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raynas.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quantity": format_quantity, "percent": "{:.1%}".format}
    page = environment.get_template(template).render(title=folder.name, **values)
    folder.write("report.html", page.encode(errors="replace"))
    return folder.location_of("report.html")
