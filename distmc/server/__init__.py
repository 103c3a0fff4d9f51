"""The HTTP server."""

import socket
from ipaddress import ip_address

from distmc.errors import DistmcError

MIN_TOKEN_LENGTH = 16


def create_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Return a socket that listens on `host` and `port`.

    Raises DistmcError if binding fails, or if `host` is not a loopback address and `token` is
    shorter than MIN_TOKEN_LENGTH: any client of the server can read the users' preferences.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ip_address(address[0]).is_loopback and len(token or "") < MIN_TOKEN_LENGTH:
            raise DistmcError(
                f"--host {host} is not a loopback address, so it requires a token of at least "
                f"{MIN_TOKEN_LENGTH} characters: set DISTMC_TOKEN or --token"
            )
        listener = socket.create_server(address, family=family, backlog=1024)
        # asyncio does not set this here, and Nagle's algorithm would delay each body by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return listener
    except (OSError, OverflowError) as error:
        raise DistmcError(f"cannot listen on {host} port {port}: {error}") from None
