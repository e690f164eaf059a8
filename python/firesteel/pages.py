"""Filling in the HTML template of a package. What is filled in stays text."""

import jinja2


def render_page(package: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(**values)
