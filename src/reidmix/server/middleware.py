"""Checking each request's token, Host and Origin headers, and size."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES, MAX_VIDEO_BYTES = 32 * 2**20, 16 * 2**30  # bytes
_PUBLIC_PATHS = ("/", "/docs", "/openapi.json", "/api/health")  # like the static files, they hold no data
_CONTENT_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; frame-ancestors 'none'"
_SECURITY_HEADERS = {
    "Content-Security-Policy": _CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",  # or a browser would cache images of people who were erased
}


class SecurityMiddleware:
    """ASGI middleware. It answers before any of a request's body is read."""

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str]) -> None:
        self.app, self.token = app, token
        self.hosts = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        limit, received_bytes = MAX_VIDEO_BYTES if scope["path"] == "/api/videos" else MAX_REQUEST_BYTES, 0

        async def receive_limited() -> Message:
            nonlocal received_bytes
            received_bytes += len((message := await receive()).get("body", b""))
            if received_bytes > limit:
                raise HTTPException(413, _format_size_error(limit))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        await (self._intercept_request(request, limit) or self.app)(scope, receive_limited, send_with_headers)

    def _intercept_request(self, request: Request, limit: int) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            return _build_error_response(400, "unknown Host; a proxy's name needs --allow-host")
        if (origin := headers.get("origin")) is not None and origin.partition("://")[2].lower() != host.lower():
            return _build_error_response(403, "requests from other origins are refused")
        cookie_name = f"reidmix-{urlsplit(f'//{host}').port or 0}"
        if path == "/" and self._is_valid_token(request.query_params.get("token", "")):
            response = RedirectResponse(".", 303)  # so that the token stays out of bookmarks
            response.set_cookie(
                cookie_name, self.token, httponly=True, samesite="strict", secure=request.scope["scheme"] == "https"
            )
            return response
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        is_same_origin = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        is_allowed = (scheme.lower() == "bearer" and self._is_valid_token(bearer)) or (
            is_same_origin and self._is_valid_token(request.cookies.get(cookie_name, ""))
        )
        if not (is_allowed or path in _PUBLIC_PATHS or path.startswith(("/static/", "/swagger-ui/"))):
            return _build_error_response(
                401,
                "this needs the token: open the address that `reidmix serve` printed",
                {"WWW-Authenticate": "Bearer"},
            )
        length = headers.get("content-length", "")
        return (
            _build_error_response(413, _format_size_error(limit))
            if length.isdecimal() and int(length) > limit
            else None
        )

    def _is_valid_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.encode(errors="replace"), self.token.encode())

    def _is_allowed_host(self, host: str) -> bool:
        """DNS rebinding needs a name, so any IP address is allowed."""
        try:
            address = urlsplit(f"//{host}")
            return address.port != 0 and (
                address.hostname in self.hosts or bool(ipaddress.ip_address(address.hostname or ""))
            )
        except ValueError:
            return False


def _format_size_error(limit: int) -> str:
    return f"the request is larger than the limit of {limit >> 20:,} MB"


def _build_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
