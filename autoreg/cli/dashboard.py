"""Serve optuna-dashboard for a storage, to this machine only."""

import sys
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from autoreg.core.errors import InputError
from autoreg.storage.locations import dashboard_target, open_storage, redact

LOOPBACK = "127.0.0.1"


class _Server(ThreadingMixIn, WSGIServer):
    """With threads, because a browser keeps idle connections open."""

    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, *_: Any) -> None:
        """The page asks for news every few seconds."""


def serve(storage: str, port: int) -> None:
    """Until interrupted. The dashboard has no login, and can change and delete studies."""
    try:
        from optuna_dashboard import wsgi
    except ImportError as error:
        raise InputError(
            f'The dashboard is not installed. Run: {sys.executable} -m pip install "optuna-dashboard>=0.21"'
        ) from error
    target = dashboard_target(storage)
    open_storage(storage)  # reports a wrong URL in plain words, and without its password
    try:
        server = make_server(LOOPBACK, port, wsgi(target), _Server, _QuietHandler)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Pass another --port, or 0 for any.") from error
    with server, suppress(KeyboardInterrupt):
        address = f"http://{LOOPBACK}:{server.server_port}/"
        print(f"Showing {redact(storage)} at {address} until Ctrl-C.", file=sys.stderr, flush=True)
        server.serve_forever()
