"""A proxy whose silent connections end in time, as they do when a kernel gives up on them."""

from time import monotonic

from tests.support.proxy import Proxy


class Network(Proxy):
    def __init__(self, url):
        super().__init__(url)
        self._silent_since = {}

    def cut_silent(self, longer_than):
        """Nothing else ends a wait on a connection that a producer or a handler uses itself."""
        now = monotonic()
        with self._lock:
            silent = [link for link in self._links if link.swallowed]
            self._silent_since = {link: self._silent_since.get(link, now) for link in silent}
            for link, since in self._silent_since.items():
                if now - since > longer_than:
                    link.cut()
