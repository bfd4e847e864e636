"""Refusing query parameters and form fields that a route does not declare. FastAPI would ignore them."""

from collections.abc import Collection, Iterable

from fastapi import Request

from reidmix.errors import InputError, format_suggestion


async def reject_unknown_fields(request: Request) -> None:
    """Compare the request's names with the OpenAPI schema of its route. JSON bodies are checked by their models."""
    if not (route := request.scope["route"]).include_in_schema:
        return
    schema = request.app.openapi()
    operation = schema["paths"][route.path_format][request.method.lower()]
    query_names = [parameter["name"] for parameter in operation.get("parameters", ()) if parameter["in"] == "query"]
    _check_names(request.query_params, query_names, "query parameter")
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        if media_type in ("multipart/form-data", "application/x-www-form-urlencoded"):
            body_schema = schema["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]
            _check_names(await request.form(), body_schema["properties"], "form field")


def _check_names(given_names: Iterable[str], known_names: Collection[str], kind: str) -> None:
    for name in given_names:
        if name not in known_names:
            advice = format_suggestion(name, known_names) if known_names else "this route takes none"
            raise InputError(f"{name}: unknown {kind}; {advice}")
