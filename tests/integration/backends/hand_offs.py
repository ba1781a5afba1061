"""A hand-off by hand, as request 1, that stops at a chosen stage."""

from kvrelay_proto.v1 import node_pb2
from tests.support.in_process import random_prompt

PROMPT = random_prompt(70, "behaviour")
LONG = 300


def tokens_of(result, choice=0):
    return list(result.choices[choice].token_ids)


def was_split(result):
    """Whether the decode node pulled KV, and computed nothing of the prompt."""
    return bool(result.route.kv_bytes) and not result.route.decode_prefill_tokens


async def hand_off_up_to(stage, source, reader):
    prompt, sampling = node_pb2.Prompt(token_ids=PROMPT), node_pb2.SamplingSpec(max_tokens=LONG)
    lent, ticket = source.ticket(1), reader.ticket(1)
    await reader.call("ReserveKv", ticket=ticket, prompt=prompt)
    if stage == "reserved":
        return
    await source.call("RunPrompt", ticket=lent, prompt=prompt, sampling=sampling, lend=True)
    if stage == "prefilling":
        return
    first = await source.next_token(1)
    if stage == "prefilled":
        return
    await reader.call("PullKv", ticket=ticket, source=lent)
    if stage == "pulled":
        return
    await reader.call("MergeKv", ticket=ticket)
    if stage == "merged":
        return
    begun = node_pb2.Continuation(token_ids=[first.token_id])
    await reader.call("RunDecoder", ticket=ticket, prompt=prompt, sampling=sampling, continuations=[begun])
    assert (await reader.next_token(1)).index == 1
