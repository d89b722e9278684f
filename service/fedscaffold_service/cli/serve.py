"""`fedscaffold serve`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold._address import DEFAULT_ADDRESS, Address
from fedscaffold_service.settings import Settings

_DRAIN_SECONDS = 8.0


def serve(
    listen: Annotated[
        str, typer.Option(envvar="FEDSCAFFOLD_LISTEN", help="HOST:PORT; port 0 picks a free one.")
    ] = DEFAULT_ADDRESS,
    state_dir: Annotated[
        Path, typer.Option(envvar="FEDSCAFFOLD_STATE_DIR", help="Where the jobs are kept.")
    ] = Path("fedscaffold-state"),
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure", envvar="FEDSCAFFOLD_INSECURE", help="Listen beyond loopback unprotected."
        ),
    ] = False,
) -> None:
    """Run the aggregation service until SIGTERM or Ctrl-C."""
    address = Address.parse(listen, listening=True)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fedscaffold").setLevel(logging.INFO)
    asyncio.run(_serve(Settings(listen=address, state_dir=state_dir, insecure=insecure)))


async def _serve(settings: Settings) -> None:
    from fedscaffold_service.rpc.server import running_service

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running_service(settings, drain_seconds=_DRAIN_SECONDS) as service:
        print(f"listening on {service.address}", flush=True)
        await stop.wait()
