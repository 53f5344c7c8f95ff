"""The rendezvous of a process group."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

Address = tuple[str, int]


def open_store(host: str, timeout_s: float) -> tuple[TCPStore, Address]:
    """Listen on `host` alone, on a port that is ours from the moment it is chosen."""
    listener = socket.create_server((host, 0), backlog=4096)
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def join_store(address: Address, timeout_s: float) -> TCPStore:
    return TCPStore(address[0], address[1], timeout=timedelta(seconds=timeout_s))
