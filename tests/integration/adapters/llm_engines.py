"""LLMEngines for tests, attached to nodes that run already."""

import contextlib
import itertools
import queue

import pytest

from kvrelay.adapters.llm_engine import ClusterInfo, LLMEngine, LLMException, LLMReq, LLMStatusCode
from tests.support.clusters import wait_until

SUCCESS = LLMStatusCode.LLM_SUCCESS
BATCH, BLOCKS = "llm.PagedAttentionMaxSeqsNum", "llm.PagedAttentionBlocksNum"

_cluster_ids = itertools.count(100)


@contextlib.contextmanager
def fails(status, words=None):
    with pytest.raises(LLMException, match=words) as caught:
        yield
    assert caught.value.status_code is LLMStatusCode[f"LLM_{status}"], caught.value


def attached(address, role, options=None, model=None, cluster_id=None):
    engine = LLMEngine(cluster_id or next(_cluster_ids))
    defaults = {"llm.Role": role, "llm.batch_mode": "manual", BATCH: 3, BLOCKS: 32, "kvrelay.Node": address}
    engine.LLMEngineInitializeV2(model, defaults | (options or {}))
    return engine


def peer_of(prompter):
    return ClusterInfo(prompter.cluster_id, remote_ip_infos=prompter.listen_ip_infos)


def all_free(engine):
    status = engine.FetchLLMEngineStatus()
    return status.num_free_blocks == status.num_total_blocks


class Answers(queue.SimpleQueue):
    """A callback that keeps what it is given."""

    def __call__(self, status, outputs):
        self.put((status, outputs))

    def next(self):
        return self.get(timeout=60)


class Pair:
    def __init__(self, prompter, decoder):
        self.prompter, self.decoder, self.peer = prompter, decoder, peer_of(prompter)
        assert decoder.LinkClusters([self.peer]) == (SUCCESS, [SUCCESS])

    def req(self, req_id, **fields):
        return LLMReq(req_id, prompt_cluster_id=self.prompter.cluster_id, **fields)

    def prompt(self, req_id, tokens, **fields):
        return self.prompter.RunPrompt(self.req(req_id, **fields), tokens).token_ids[0]

    def seat(self, req_id, tokens, index, batch_id=0, **fields):
        """Runs the prompt, merges it, and returns its first token."""
        first = self.prompt(req_id, tokens, **fields)
        self.decoder.PullKv(self.req(req_id))
        self.decoder.MergeKv(req_id, index, batch_id)
        return first

    def wait_all_free(self):
        wait_until(lambda: all_free(self.prompter) and all_free(self.decoder), "every block is given back")


class Engines(contextlib.ExitStack):
    """Makes engines on a cluster's nodes, and finalizes them on leaving."""

    def __init__(self, cluster):
        super().__init__()
        nodes = cluster.nodes()
        self.addresses = {
            role: f"{nodes[node_id]['host']}:{nodes[node_id]['port']}"
            for role, node_id in (("Prompt", "prompt-0"), ("Decoder", "decode-0"))
        }

    def one(self, role, options=None, **arguments):
        return self.enter_context(attached(self.addresses[role], role, options, **arguments))

    def pair(self, options=None, decoder=None, model=None):
        return Pair(
            self.one("Prompt", options, model=model),
            self.one("Decoder", (options or {}) | (decoder or {}), model=model),
        )


@contextlib.contextmanager
def engines_on(cluster):
    with Engines(cluster) as made:
        yield made
    wait_until(
        lambda: not any(node["blocks"]["pinned"] for node in cluster.wait_idle().values()), "no pin is left"
    )
