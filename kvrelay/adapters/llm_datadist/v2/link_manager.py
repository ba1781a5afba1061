"""Makes, accepts and ends a cluster's links."""

from __future__ import annotations

import contextlib
import functools
import queue
import socket
import threading
import time
import types
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import grpc

from kvrelay.adapters.llm_datadist.arguments import invalid
from kvrelay.adapters.llm_datadist.configs import Settings
from kvrelay.adapters.llm_datadist.status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.v2.cache_table import CacheTable
from kvrelay.adapters.llm_datadist.v2.link import Link
from kvrelay.adapters.llm_datadist.v2.link_stream import LinkStream, MessageQueue
from kvrelay_common import rpc
from kvrelay_common.auth import BearerAuth
from kvrelay_common.secret_store import local_token, recorded
from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.v1 import datadist_pb2_grpc
from kvrelay_proto.v1.datadist_pb2 import DataDistMessage as Message

_REDIAL_SECONDS = 0.05
# There are no keepalive pings, because sync_kv_timeout alone says how long a peer may be silent.
_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.bdp_probe", 0),
)


class _DaemonThreads(Executor):
    """Python joins a ThreadPoolExecutor's threads at exit, so an open link would keep the program alive."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(
            target=lambda: future.set_result(function(*arguments, **keywords)), daemon=True
        ).start()
        return future


class LinkManager:
    """A link works both ways. Two clusters that both listen may also each link to the other."""

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self.caches = CacheTable(settings.pool_bytes, self._withdraw)
        self._cluster_id = cluster_id
        self._settings = settings
        self.address: tuple[str, int] | None = None
        self._listening = contextlib.ExitStack()
        self._lock = threading.Condition()
        # Each link, for as long as its thread runs, and whether this end dialled it.
        self._links: dict[Link, bool] = {}
        self._changing: set[int] = set()
        self.closed = False

    def listen(self, address: tuple[str, int] | None) -> None:
        """Moves the listener, or stops it. A failure leaves the old one."""
        if address == self.address:
            return
        with contextlib.ExitStack() as stack:
            self.address = stack.enter_context(self._server(*address)) if address else None
            previous, self._listening = self._listening, stack.pop_all()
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
            if self._responds(self._find(cluster_id, dialled=True)):
                raise LLMException(f"cluster {cluster_id} is already linked", LLMStatusCode.LLM_ALREADY_LINK)
            deadline = time.monotonic() + timeout
            # Redialling lets two processes start together, without agreeing on which is ready first.
            while True:
                try:
                    return self._dial(cluster_id, address, local_host, deadline)
                except (RelayError, OSError) as error:
                    may_come_up = isinstance(error, RelayError) and error.reason is Reason.NOT_SERVING
                    if not may_come_up or time.monotonic() + 2 * _REDIAL_SECONDS >= deadline:
                        raise LLMException(
                            f"cannot link to cluster {cluster_id}: {str(error).rstrip('. ')}. Check the "
                            "peer's listen_ip_info and cluster id, and that both ends have the same "
                            "cluster token and tls_dir",
                            LLMStatusCode.LLM_LINK_FAILED,
                        ) from None
                time.sleep(_REDIAL_SECONDS)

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
                    link.unlink_peer(timeout)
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

    @contextlib.contextmanager
    def _server(self, host: str, port: int) -> Iterator[tuple[str, int]]:
        """A blocking server, since the program may have an event loop of its own, or none."""
        access = self._settings.access
        server = grpc.server(_DaemonThreads(), options=_GRPC_OPTIONS)  # type: ignore[arg-type]
        try:
            token = access.token or local_token()
            port = rpc.bind_first(server, host, range(port, port + 1), "listen_ip_info", access.server_tls)
        except StartupError as error:
            raise LLMException(str(error).replace(" or --host", "")) from None
        service = types.SimpleNamespace(
            Link=functools.partial(self._accept, host, BearerAuth([token], "cluster token", ""))
        )
        datadist_pb2_grpc.add_DataDistServicer_to_server(service, server)
        try:
            with recorded(host, port, cluster_token=token):
                server.start()
                yield host, port
        finally:
            server.stop(None).wait()

    def _dial(
        self, cluster_id: int, address: tuple[str, int], local_host: str | None, deadline: float
    ) -> None:
        host = _local_address(address, local_host)
        hello = Message.Hello(
            cluster_id=self._cluster_id, expected_cluster_id=cluster_id, host=host if local_host else ""
        )
        outgoing: MessageQueue = queue.SimpleQueue()
        outgoing.put(Message(hello=hello))
        credentials, target = self._settings.access.credentials, rpc.join_address(*address)
        secret = credentials.secret_at(target)
        with contextlib.ExitStack() as on_failure, rpc.relay_errors():
            channel = credentials.channel(grpc, target, _GRPC_OPTIONS)
            on_failure.callback(channel.close)
            on_failure.callback(outgoing.put, None)
            call = datadist_pb2_grpc.DataDistStub(channel).Link(iter(outgoing.get, None))
            # A gRPC deadline would limit the life of the link too.
            timer = threading.Timer(max(deadline - time.monotonic(), _REDIAL_SECONDS), call.cancel)
            timer.start()
            try:
                next(call, None)
            except grpc.RpcError as error:
                # The stored secret changes if the listener started during this call.
                if error.code() is grpc.StatusCode.CANCELLED or credentials.secret_at(target) != secret:
                    raise RelayError(Reason.NOT_SERVING, "it did not answer") from None
                raise
            finally:
                timer.cancel()
            stream = LinkStream(
                call, outgoing, channel.close, f"cluster {cluster_id}", self._settings.timeout
            )
            self._add(Link(stream, cluster_id, host, address[0], self.caches, self._settings), dialled=True)
            on_failure.pop_all()

    def _accept(
        self, host: str, auth: BearerAuth, requests: Iterator[Message], context: grpc.ServicerContext
    ) -> Iterator[Message]:
        outgoing: MessageQueue = queue.SimpleQueue()
        try:
            auth.admit(str(dict(context.invocation_metadata()).get("authorization", "")).encode())
            hello = next(requests, Message()).hello
            self._check_hello(hello)
            peer_host = hello.host or _peer_host(context)
            stream = LinkStream(
                requests, outgoing, context.cancel, f"cluster {hello.cluster_id}", self._settings.timeout
            )
            link = Link(stream, hello.cluster_id, host, peer_host, self.caches, self._settings)
            # The reply is queued before this end can make a call, and sent only once the link is listed.
            outgoing.put(Message(is_reply=True))
            self._add(link, dialled=False)
        except RelayError as error:
            context.abort(error.reason.grpc_code, error.message)
        return iter(outgoing.get, None)  # type: ignore[arg-type]

    def _check_hello(self, hello: Message.Hello) -> None:
        if hello.expected_cluster_id != self._cluster_id:
            raise RelayError(
                Reason.INCOMPATIBLE, f"it is cluster {self._cluster_id}, not {hello.expected_cluster_id}"
            )
        # A peer whose host crashed left its old link open, and must not be locked out by it.
        if self._responds(self._find(hello.cluster_id, dialled=False)):
            raise RelayError(
                Reason.INCOMPATIBLE, f"another cluster with the id {hello.cluster_id} is linked to it"
            )

    def _add(self, link: Link, dialled: bool) -> None:
        with self._lock:
            if self.closed:
                raise RelayError(Reason.INCOMPATIBLE, f"cluster {self._cluster_id} has been finalized")
            self._links[link] = dialled
        threading.Thread(target=self._serve, args=(link,), name="datadist-link", daemon=True).start()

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
    def _responds(link: Link | None) -> bool:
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


def _peer_host(context: grpc.ServicerContext) -> str:
    """gRPC names a peer as in "ipv6:%5B::1%5D:50000"."""
    address = urllib.parse.unquote(context.peer()).partition(":")[2]
    return address.rpartition(":")[0].strip("[]")


def _local_address(remote: tuple[str, int], local_host: str | None) -> str:
    """The address from which this host reaches `remote`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in remote[0] else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind((local_host or "", 0))
        probe.connect(remote)
        return str(probe.getsockname()[0])
