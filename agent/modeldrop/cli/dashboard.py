"""dashboard"""

import contextlib
import threading
from typing import Annotated

from typer import Option

from modeldrop.cli.options import Broker, grouped
from modeldrop.cli.status import until_stopped
from modeldrop.cli.terminal import say, warn


@grouped
def dashboard(
    *,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8470,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also answer to this host name.")
    ] = None,
    broker: Broker,
) -> None:
    """Serve a read-only live page of the fleet, and /metrics for Prometheus."""
    from modeldrop.fleet.dashboard.server import Dashboard

    with (
        Dashboard(host, port, allow_host or ()) as server,
        broker.client() as client,
        until_stopped(),
        contextlib.closing(client.watch()) as snapshots,
    ):
        server.show(next(snapshots))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            if not server.is_private:
                warn("warning: it has no password, so whoever can reach it can see the fleet")
            say(f"The dashboard is at {server.url} and its metrics at {server.url}metrics")
            for fleet in snapshots:
                server.show(fleet)
        finally:
            server.shutdown()
