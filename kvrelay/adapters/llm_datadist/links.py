"""Makes, accepts and ends a cluster's links."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.arguments import invalid
from kvrelay.adapters.llm_datadist.cache_table import CacheTable
from kvrelay.adapters.llm_datadist.config import Settings
from kvrelay.adapters.llm_datadist.link import Link
from kvrelay.adapters.llm_datadist.messages import Done, Introduction
from node_runtime.transports import TransportError, frames
from node_runtime.transports.connection import Connection, dial
from node_runtime.transports.listener import Listener

_REDIAL_SECONDS = 0.05


class Links:
    """A link works both ways. Two clusters that both listen may also each link to the other."""

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self.caches = CacheTable(settings.pool_bytes, self._withdraw)
        self._cluster_id = cluster_id
        self._settings = settings
        self._listener: Listener | None = None
        self._lock = threading.Condition()
        # Each link, for as long as its thread runs, and whether this end dialled it.
        self._links: dict[Link, bool] = {}
        self._changing: set[int] = set()
        self.closed = False

    @property
    def address(self) -> tuple[str, int] | None:
        return self._listener.address[:2] if self._listener else None

    def listen(self, address: tuple[str, int] | None) -> None:
        """Moves the listener, or stops it. A failure leaves the old one."""
        if address == self.address:
            return
        try:
            listener = Listener(address, self._accept, self._settings.secret) if address else None
        except OSError as error:
            raise LLMException(f"cannot listen: {error.strerror}. Change listen_ip_info") from None
        previous, self._listener = self._listener, listener
        if previous:
            previous.close()

    def linked_clusters(self) -> list[int]:
        with self._lock:
            return sorted({link.cluster_id for link in self._links if link.is_up})

    def to(self, cluster_id: int) -> Link:
        if link := self._find(cluster_id, dialled=True) or self._find(cluster_id, dialled=False):
            return link
        raise LLMException(
            f"cluster {self._cluster_id} is not linked to cluster {cluster_id}. Call link_clusters first",
            LLMStatusCode.LLM_NOT_YET_LINK,
        )

    def link(self, cluster_id: int, address: tuple[str, int], local_host: str | None, timeout: float) -> None:
        if cluster_id == self._cluster_id:
            raise invalid(f"cluster {cluster_id} cannot link to itself")
        with self._change_of(cluster_id):
            if self._answers(self._find(cluster_id, dialled=True)):
                raise LLMException(f"cluster {cluster_id} is already linked", LLMStatusCode.LLM_ALREADY_LINK)
            try:
                with contextlib.ExitStack() as on_failure:
                    connection = _dial_until(address, local_host, time.monotonic() + timeout)
                    on_failure.callback(connection.close)
                    connection.greet(self._settings.secret)
                    connection.send(Introduction(self._cluster_id, cluster_id))
                    connection.receive(Done)
                    link = self._admit(connection, cluster_id, dialled=True)
                    on_failure.pop_all()
            except TransportError as error:
                raise LLMException(
                    f"cannot link to cluster {cluster_id}: {error}. Check the peer's listen_ip_info and "
                    "cluster id, and that both ends have the same cluster token",
                    LLMStatusCode.LLM_LINK_FAILED,
                ) from None
            threading.Thread(target=self._serve, args=(link,), name="datadist-link", daemon=True).start()

    def unlink(self, cluster_id: int, timeout: float, force: bool) -> None:
        with self._change_of(cluster_id):
            if not (link := self._find(cluster_id, dialled=True) or self._find(cluster_id, dialled=False)):
                return
            if link.is_busy and not force:
                raise LLMException(
                    f"a transfer with cluster {cluster_id} is running. Wait for it, or pass force=True",
                    LLMStatusCode.LLM_LINK_BUSY,
                )
            try:
                if not force:
                    link.say_goodbye(timeout)
            except LLMException as error:
                if error.status_code is LLMStatusCode.LLM_TIMEOUT:
                    raise LLMException(
                        f"cluster {cluster_id} did not answer, so only this end is known to be unlinked",
                        LLMStatusCode.LLM_NOTIFY_PROMPT_UNLINK_FAILED,
                    ) from None
            finally:
                link.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            links = list(self._links)
        for link in links:
            link.close()
        self.listen(None)
        with self._lock:
            self._lock.wait_for(lambda: not self._links)
        self.caches.clear()

    def _accept(self, connection: Connection) -> None:
        connection.send(frames.Welcome())
        peer = connection.receive(Introduction)
        if peer.expected_cluster_id != self._cluster_id:
            raise TransportError(f"it is cluster {self._cluster_id}, not {peer.expected_cluster_id}")
        # A peer whose host crashed left its old link open, and must not be locked out by it.
        if self._answers(self._find(peer.cluster_id, dialled=False)):
            raise TransportError(f"another cluster with the id {peer.cluster_id} is linked to it")
        self._serve(self._admit(connection, peer.cluster_id, dialled=False))

    def _admit(self, connection: Connection, cluster_id: int, dialled: bool) -> Link:
        link = Link(connection, cluster_id, self.caches, self._settings)
        # Under the lock, so that the link is listed by the time the peer uses it, and is not used sooner.
        with self._lock:
            if self.closed:
                raise TransportError(f"cluster {self._cluster_id} has been finalized")
            if not dialled:
                connection.send(Done())
            self._links[link] = dialled
        return link

    def _serve(self, link: Link) -> None:
        try:
            link.serve()
        finally:
            with self._lock:
                del self._links[link]
                self._lock.notify_all()

    def _find(self, cluster_id: int, dialled: bool) -> Link | None:
        with self._lock:
            for link, was_dialled in self._links.items():
                if (link.cluster_id, was_dialled) == (cluster_id, dialled) and link.is_up:
                    return link
        return None

    @staticmethod
    def _answers(link: Link | None) -> bool:
        if link:
            with contextlib.suppress(LLMException):
                link.ping()
                return True
        return False

    def _withdraw(self, cache_id: int) -> None:
        with self._lock:
            links = list(self._links)
        for link in links:
            link.withdraw(cache_id)

    @contextlib.contextmanager
    def _change_of(self, cluster_id: int) -> Iterator[None]:
        with self._lock:
            if cluster_id in self._changing:
                raise LLMException(
                    f"cluster {cluster_id} is being linked or unlinked. Wait for that call",
                    LLMStatusCode.LLM_PROCESSING_LINK,
                )
            self._changing.add(cluster_id)
        try:
            yield
        finally:
            with self._lock:
                self._changing.remove(cluster_id)


def _dial_until(address: tuple[str, int], local_host: str | None, deadline: float) -> Connection:
    """Two processes that start together do not have to agree on which is ready first."""
    while True:
        try:
            return dial(address, max(deadline - time.monotonic(), _REDIAL_SECONDS), local_host)
        except TransportError:
            if time.monotonic() + _REDIAL_SECONDS >= deadline:
                raise
            time.sleep(_REDIAL_SECONDS)
