"""Assembling the server, and running it."""

import errno
import os
import secrets
import socket
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from PIL import Image
from starlette.formparsers import MultiPartParser
from threadpoolctl import threadpool_limits

from reidmix import __version__
from reidmix.errors import Conflict, InputError, NotFound
from reidmix.files import StrPath
from reidmix.gallery.gallery import Gallery
from reidmix.gallery.retention import RetentionPolicy
from reidmix.progress import log
from reidmix.server import schemas
from reidmix.server.middleware import MAX_REQUEST_BYTES, SecurityMiddleware
from reidmix.server.routes import cameras as camera_routes
from reidmix.server.routes import model as model_routes
from reidmix.server.routes import people, search, sightings, status, videos
from reidmix.server.service import Service
from reidmix.server.strict_fields import reject_unknown_fields
from reidmix.server.workers.cameras import parse_cameras
from reidmix.text import to_valid_text

STATIC_DIRECTORY = Path(__file__).with_name("static")
_API_DESCRIPTION = "Send `Authorization: Bearer TOKEN`, or the cookie that the [web app](./) sets."


def create_app(service: Service, token: str, hosts: Collection[str] = ()) -> FastAPI:
    # HTTPBearer only declares the token in the OpenAPI schema. `SecurityMiddleware` checks it.
    app = FastAPI(
        title="reidmix",
        version=__version__,
        description=_API_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": schemas.Error}, 422: {"model": schemas.Error}},
        dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(reject_unknown_fields)],
    )
    app.state.service = service
    MultiPartParser.spool_max_size = MAX_REQUEST_BYTES  # so that no photo reaches the temporary directory
    for routes in (search, sightings, videos, people, camera_routes, model_routes, status):
        app.include_router(routes.router, tags=[routes.__name__.rpartition(".")[2].title()])
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.mount("/swagger-ui", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.add_route("/", lambda _: FileResponse(STATIC_DIRECTORY / "index.html"))
    app.add_route("/docs", lambda _: FileResponse(STATIC_DIRECTORY / "docs.html"))
    for error_type in (InputError, RequestValidationError, UnicodeError):
        app.add_exception_handler(error_type, _handle_input_error)
    app.add_exception_handler(OSError, _handle_os_error)
    app.add_middleware(SecurityMiddleware, token=token, hosts=hosts)
    return app


def _handle_input_error(_: Request, error: Exception) -> Response:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        detail = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    body: dict[str, Any] = {"detail": to_valid_text(detail)}
    if isinstance(error, search.AmbiguousPhoto):
        body["boxes"] = error.boxes
    return JSONResponse(body, 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 422)


def _handle_os_error(_: Request, error: Exception) -> Response:
    log.warning("%s", error)
    status_code = 507 if getattr(error, "errno", None) == errno.ENOSPC else 500
    return JSONResponse({"detail": f"the server's disk: {getattr(error, 'strerror', None) or error}"}, status_code)


def serve(
    gallery: StrPath,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    cameras: Sequence[str] = (),
    keep: str | None = None,
    max_size: str | int | None = None,
    allowed_hosts: Sequence[str] = (),
    model: StrPath | None = None,
    detector: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> None:
    """Serve a gallery, which is created if it is missing, until Ctrl-C. Each of `cameras` is NAME=ADDRESS."""
    addresses, retention = parse_cameras(cameras), RetentionPolicy.parse(keep, max_size)
    token = os.environ.get("REIDMIX_TOKEN", "").strip()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from error
    # Connections inherit this. asyncio sets it only on its own sockets, and without it each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, Gallery(gallery, device=device, precision=precision) as open_gallery:
        open_gallery.create(model)
        if not open_gallery.database.is_writable():
            raise InputError(f"{gallery}: is read-only, and a server must write its audit log; serve a writable copy")
        open_gallery.encoder.embed(Image.new("RGB", (64, 128)))  # so that the first search does not wait for it
        with open_gallery.database.read() as transaction:
            retention.validate(transaction)
        service = Service(open_gallery, addresses, detector, retention)
        name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        address = f"http://{name}:{listener.getsockname()[1]}/"
        if token:
            print(f"{address}?token=...  (with the value of REIDMIX_TOKEN)", flush=True)
        else:
            token = secrets.token_urlsafe(24)
            print(f"{address}?token={quote(token)}", flush=True)
        if name not in ("localhost", "[::1]") and not host.startswith("127."):
            log.warning("Other computers can reach this port, and it is not encrypted; put it behind a TLS proxy")
        app = create_app(service, token, [host, *allowed_hosts])
        # The access log would hold the token.
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=2)
        service.start()
        try:
            with threadpool_limits(1, "blas"):  # requests run in parallel, and idle BLAS threads spin
                _Server(config, service).run([listener])
        finally:
            service.stop()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self.service = service

    def handle_exit(self, sig: int, frame: Any) -> None:
        """Ends the event streams. Unlike uvicorn, it does not raise the signal again, so open tracks are committed."""
        self.service.request_stop()
        self.should_exit = True
