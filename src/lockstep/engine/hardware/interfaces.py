"""Finds the network interface on which the job's other nodes can reach this one.

Left alone, gloo listens on the address of the host name, which many systems give as 127.0.1.1.
"""

import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass

import psutil
from torch import distributed

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


@dataclass(frozen=True)
class Route:
    source: str
    target: str

    @property
    def leaves_this_node(self) -> bool:
        return self.source != self.target and not ipaddress.ip_address(self.target).is_loopback


def route_to(host: str) -> Route | None:
    """Connecting a datagram socket makes the kernel choose a route, and sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return Route(source=probe.getsockname()[0], target=probe.getpeername()[0])
    return None


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        held = [entry.address.partition("%")[0] for entry in entries]
        # gloo takes an interface's first address, so the loopback device is of no use, whatever else it holds.
        if address in held and "127.0.0.1" not in held:
            return name
    return None


def _route_from_main_node(store: distributed.Store, count: int) -> Route | None:
    for rank in range(count):
        if address := store.get(f"lockstep/address/{rank}").decode():
            return route_to(address)
    return None  # every process is on this machine


def default_gloo_interface(store: distributed.Store, rank: int, count: int) -> None:
    """Every process calls this before any gloo group is made. A user's own choice of interface stays."""
    route = route_to(os.environ["MASTER_ADDR"])
    outward = route if route and route.leaves_this_node else None
    # Even where the user chose: the main node may have no such choice, and waits for this.
    store.set(f"lockstep/address/{rank}", outward.source if outward else "")
    if os.environ.get(_VARIABLE):
        return
    # The main node's route to itself says nothing, so it takes its route to another node.
    route = outward or _route_from_main_node(store, count)
    if route and (interface := _interface_with(route.source)):
        os.environ[_VARIABLE] = interface
