"""Rendering of self-contained HTML pages with embedded images."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from reidmix import outputs
from reidmix.errors import InputError
from reidmix.files import StrPath


def validate_report_path(path: StrPath | None, overwrite: bool) -> None:
    if path is None:
        return
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: a report must be an .html file")
    outputs.check_replaceable(Path(path), overwrite)


def encode_data_url(content: bytes, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_template(template: str, filters: Mapping[str, Callable[..., Any]], **context: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # most commands write no page

    environment = Environment(loader=PackageLoader("reidmix.reports"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= filters
    return environment.get_template(template).render(**context)
