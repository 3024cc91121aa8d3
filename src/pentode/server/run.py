"""From loading the model to the last answer after SIGTERM."""

import gc
import signal
import socket
import sys

import uvicorn

from pentode.core.errors import ArgumentError
from pentode.jobs.loading import Loading
from pentode.server.app import app_of
from pentode.server.health import warm_up
from pentode.server.http_protocol import HttpProtocol
from pentode.server.service import Service
from pentode.server.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than a proxy keeps an idle connection, so that the proxy is the one to close it
_LAME_DUCK_SECONDS = 1  # after SIGTERM, in which a request that is already on its way is still taken
_DRAIN_SECONDS = 3600


def serve(loading: Loading, settings: Settings) -> None:
    """It takes the address first, and listens only once the kernels are warm."""
    with bound(settings.host, settings.port) as listener:
        service = Service(frontend := loading.load(loading.open()), settings)
        warm_up(frontend)
        server = server_of(service)
        gc.freeze()  # or each full collection would stop every request while it walks PyTorch's objects
        gc.collect()  # or the collector would still count those, and let garbage grow to a quarter of their number
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has finished
            signal.signal(number, server.handle_exit)
        listener.listen(server.config.backlog)
        print(f"pentode: serving {settings.name} at {_url_of(listener)}", file=sys.stderr, flush=True)
        try:
            server.run([listener])
        finally:
            frontend.loop.stop()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            print(f"pentode: finishing the open requests ({count}); Ctrl-C drops them", file=sys.stderr, flush=True)
        await super().shutdown(sockets)


def server_of(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        app_of(service),
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a query string could hold a key
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=_LAME_DUCK_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return _Server(config)


def bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")  # there it shares the port
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ArgumentError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
