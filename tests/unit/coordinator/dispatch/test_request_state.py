import random
from array import array

from coordinator.dispatch import request_state
from kvrelay_proto.block_hash import TOKEN_TYPECODE, extend_keys, root_key, short_key
from kvrelay_proto.v1.node_pb2 import KvLayout, Prompt


def test_cached_routing_keys_are_the_keys_that_nodes_compute():
    rng, tokens = random.Random(0), []
    request_state._span_keys.cache_clear()
    for _ in range(40):
        tokens = tokens[: rng.choice([len(tokens)] * 3 + [len(tokens) // 2])]
        tokens += rng.choices(range(2**32), k=rng.choice([0, 1, 256, 300]))
        layout, salt = KvLayout(block_size=rng.choice([2, 4])), rng.choice(["", "a"])
        keys, size = [], layout.block_size
        extend_keys(keys, root_key(layout, salt), array(TOKEN_TYPECODE, tokens), size, len(tokens) // size)
        prompt = Prompt(token_ids=tokens, cache_salt=salt)
        assert request_state._routing_keys(prompt, layout) == list(map(short_key, keys))
    assert request_state._span_keys.cache_info().hits > 10
