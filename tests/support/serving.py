"""A server in this process, on loopback."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from reidmix.gallery.retention import RetentionPolicy
from reidmix.server.app import create_app
from reidmix.server.service import Service

TOKEN = "the-token"


@contextmanager
def serve_gallery(gallery, keep=None, cameras=None, max_size=None):
    """Yield an HTTP client that sends the token."""
    service = Service(gallery, cameras or {}, None, RetentionPolicy.parse(keep, max_size))
    server = uvicorn.Server(uvicorn.Config(create_app(service, TOKEN, ["proxy.example"]), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as `serve` does
        service.start()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx.Client(
                base_url=base_url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60, trust_env=False
            ) as client:
                yield client
        finally:
            service.stop()
            server.should_exit = True
            thread.join()
