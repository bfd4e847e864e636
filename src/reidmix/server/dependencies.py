"""The parameters and dependencies that routes share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request, Response

from reidmix.errors import NotFound
from reidmix.gallery.audit import append_audit_entry
from reidmix.server.schemas import MAX_ID
from reidmix.server.service import Service


# These are coroutines so that FastAPI does not hand each of them to a thread.
async def _get_service(request: Request) -> Service:
    return request.app.state.service


async def _get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""


CurrentService = Annotated[Service, Depends(_get_service)]
ClientAddress = Annotated[str, Depends(_get_client_address)]


async def _get_audit_writer(service: CurrentService, client: ClientAddress) -> Callable[..., None]:
    return partial(append_audit_entry, service.gallery.path, client=client)


AuditWriter = Annotated[Callable[..., None], Depends(_get_audit_writer)]
PathId = Annotated[int, Path(ge=1, le=MAX_ID)]
Limit = Annotated[int, Query(ge=1, le=500, description="The size of a page.")]
Offset = Annotated[int, Query(ge=0, le=MAX_ID, description="How many to skip. `cursor` is faster, and stable.")]
CURSOR_DESCRIPTION = "The `next_cursor` of the previous page."
IdCursor = Annotated[int | None, Query(ge=1, le=MAX_ID, description=CURSOR_DESCRIPTION)]


def format_id_cursor(ids: Sequence[int], limit: int) -> str | None:
    """`ids` are those of a page, followed by one more if there is a next page."""
    return str(ids[limit - 1]) if len(ids) > limit else None


def describe_binary_response(media_type: str) -> dict[str, Any]:
    """Return the keywords of a route that answers with a file."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def build_media_response(content: bytes | None, media_type: str, problem: str) -> Response:
    if not content:
        raise NotFound(problem)
    return Response(content, media_type=media_type)
