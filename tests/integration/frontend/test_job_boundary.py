"""A front end works as before when its messages are encoded and the dispatcher's output comes late."""

import asyncio
import logging

import pytest

from coordinator.api_servers.codec import decode, encode
from coordinator.job import OutputBatch
from kvrelay_proto.errors import Reason, RelayError
from tests.support.clusters import greedy_request
from tests.support.in_process import collect, random_prompt, refused, until

# The grammar fixes the text, and each of its characters takes several tokens.
STOPPED = {"constraint": {"regex": "你好😀{20}"}, "stop": ["好"], "n": 2, "temperature": 1, "seed": 1}


class HeldLink:
    """Encodes both directions, and holds the dispatcher's batches until `release`."""

    def __init__(self, dispatcher):
        self.batches = []
        self.is_holding = False
        self._deliver, send = dispatcher.output.deliver, dispatcher.send
        dispatcher.connect(self._take)
        dispatcher.send = lambda messages: send(decode(encode(messages)))

    def _take(self, batch):
        fields = batch.accepted_job_ids, batch.prompts, batch.tokens, batch.ends
        self.batches.append(OutputBatch(*decode(encode(fields))))
        if not self.is_holding:
            self.release()

    def release(self):
        asyncio.get_running_loop().call_soon(self._deliver_next)

    def _deliver_next(self):
        self.is_holding = False
        if self.batches:
            self._deliver(self.batches.pop(0))
            self.release()

    @property
    def tokens(self):
        return sum(len(batch.tokens) for batch in self.batches)


def counted_gaps(lab):
    return sum(sum(each.token_gaps._counts) for each in lab.coordinator.monitor.counters)


@pytest.mark.parametrize("meanwhile", ["nothing", "finishes", "fails", "is recovered"])
async def test_tokens_after_a_stop_string_are_neither_sent_nor_counted(lab, caplog, meanwhile):
    caplog.set_level(logging.INFO, "coordinator.observability.request_log")
    nodes = await lab.pair()
    request = greedy_request(random_prompt(20, 0), 30, logprobs=1, **STOPPED)
    expected = await collect(lab.inference.Generate(request))
    kept, gaps = expected.usage.completion_tokens, counted_gaps(lab)
    assert [choice.text for choice in expected.choices] == ["你", "你"] and gaps == kept - 2
    await nodes[1].idle()

    dispatcher = lab.coordinator.dispatcher
    link = HeldLink(dispatcher)
    link.is_holding = True
    if meanwhile != "finishes":
        gate = lab.gate(nodes[1].runner, "launch", passes=12)
    reading = asyncio.create_task(collect(lab.inference.Generate(request)))
    await until(lambda: link.tokens >= (60 if meanwhile == "finishes" else kept + 4), "tokens pile up")
    if meanwhile in ("fails", "is recovered"):
        (attempt,) = lab.coordinator.registry.clients["decode-0"].handlers.values()
        attempt.fail(RelayError(Reason.NUMERIC_OVERFLOW if meanwhile == "fails" else Reason.NOT_SERVING, "x"))
    link.release()
    result = await reading

    for ours, theirs in zip(result.choices, expected.choices, strict=True):
        assert (ours.text, ours.token_ids, ours.finish_reason) == (theirs.text, theirs.token_ids, "stop")
        assert len(ours.logprobs) == len(ours.token_ids)
    assert (result.usage.completion_tokens, result.route.decode_node) == (kept, "decode-0")
    assert counted_gaps(lab) == 2 * gaps
    logged = [(each.outcome, each.generated_tokens) for each in caplog.records if hasattr(each, "ttft_ms")]
    assert logged == [("finished", kept)] * 2
    if meanwhile != "finishes":
        gate.open()
    for node in nodes:
        await node.idle()
    assert not (dispatcher.live or dispatcher.output.timelines or dispatcher.timelines.live)


async def test_a_late_refusal_still_comes_before_the_stream(lab):
    await lab.pair(max_num_seqs=2)
    HeldLink(lab.coordinator.dispatcher)
    with refused(Reason.BAD_REQUEST, "Lower n"):
        await lab.coordinator.processor.start(greedy_request(random_prompt(20, 0), 4, n=3), is_streamed=True)
    assert [each.outcome for each in lab.coordinator.monitor.timelines.recent] == ["bad_request"]
