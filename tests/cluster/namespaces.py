"""Hosts that are network namespaces. None has a name, so each goes with its last process."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, closing, contextmanager

from tests.support.servers import find

CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


class NotPermitted(Exception):
    """The message says which right is missing."""


def _checked(status):
    if status:
        reason = os.strerror(ctypes.get_errno())
        raise NotPermitted(f"Cannot use a network namespace ({reason}): run as root.")


@contextmanager
def _coming_back():
    with open(_CURRENT) as home:
        try:
            yield
        finally:
            _checked(_libc.setns(home.fileno(), CLONE_NEWNET))


@contextmanager
def bridged_hosts(count):
    """Yield a hub and its hosts. Meanwhile this thread is on the hub, with all that it starts."""
    with ExitStack() as stack:
        hub, *hosts = (stack.enter_context(closing(Host(n + 1))) for n in range(count + 1))
        hub.ip("link add name eth0 type bridge")
        hub.come_up()
        for host in hosts:
            host.plug_into(hub)
        with hub.entered():
            yield hub, hosts


class Host:
    def __init__(self, number):
        self.address = f"192.0.2.{number}"
        self._mac = f"02:00:00:00:00:{number:02x}"
        self._port = f"port{number}"
        self._ip = find("ip", package="iproute2")
        if not hasattr(_libc, "unshare"):
            raise NotPermitted("This run needs Linux, for its network namespaces.")
        with _coming_back():
            _checked(_libc.unshare(CLONE_NEWNET))
            self._namespace = os.open(_CURRENT, os.O_RDONLY)

    @contextmanager
    def entered(self):
        """A process or a thread that is started inside stays on this host."""
        with _coming_back():
            _checked(_libc.setns(self._namespace, CLONE_NEWNET))
            yield

    def ip(self, *commands):
        with self.entered():
            subprocess.run(
                [self._ip, "-batch", "-"], input="\n".join(commands).encode(), check=True
            )

    def come_up(self):
        self.ip(
            "link set dev lo up",
            f"link set dev eth0 address {self._mac} up",
            f"address add {self.address}/24 dev eth0",
        )

    def plug_into(self, hub):
        self._hub = hub
        namespace = f"/proc/{os.getpid()}/fd/{self._namespace}"
        hub.ip(f"link add name {self._port} type veth peer name eth0 netns {namespace}")
        self.come_up()
        self.heal()
        # With fixed neighbours, no failed ARP tells a sender that the other side has gone.
        for one, other in ((self, hub), (hub, self)):
            one.ip(f"neighbour add {other.address} lladdr {other._mac} dev eth0 nud permanent")

    def cut_off(self):
        """Its link stays up, and every packet vanishes."""
        self._hub.ip(f"link set dev {self._port} nomaster")

    def heal(self):
        self._hub.ip(f"link set dev {self._port} master eth0 up")

    @contextmanager
    def unheard_by(self, other):
        """What it sends to the other vanishes, and what the other sends still arrives."""
        self.ip(f"neighbour replace {other.address} lladdr 02:00:00:00:ff:ff dev eth0")
        try:
            yield
        finally:
            self.ip(f"neighbour delete {other.address} dev eth0")

    def close(self):
        os.close(self._namespace)
