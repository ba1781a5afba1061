"""A runner without tensors whose every token depends on every KV entry that it reads.

A position's "KV" is a hash of the tokens up to it, so a wrong, stale or overwritten block changes the text.
"""

from node_runtime.step import StepResult

VOCAB = 50


def _chain(state, token):
    return hash((state, token))


def _draw(entries, choice):
    return hash((tuple(entries), choice)) % VOCAB


def kv_of(tokens):
    entries, state = [], 0
    for token in tokens:
        entries.append(state := _chain(state, token))
    return entries


def expected_answer(prompt, choice, max_tokens, stops=()):
    answer = []
    while len(answer) < max_tokens and not (answer and answer[-1] in stops):
        answer.append(_draw(kv_of([*prompt, *answer]), choice))
    return answer


class SimulatedDevice:
    def __init__(self, blocks, block_size):
        self.size = block_size
        self.pool = [[None] * block_size for _ in range(blocks)]
        self.tokens, self.tables, self.choices = {}, {}, {}

    def read(self, blocks, length):
        return [self.pool[blocks[at // self.size]][at % self.size] for at in range(length)]

    def run(self, plan):
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        assert len(set(plan.slots)) == len(plan.slots)
        for load in plan.loads:
            self.tokens[load.slot], self.tables[load.slot] = list(load.tokens), []
            self.choices[load.slot] = load.choice
        for slot, index, blocks in plan.block_writes:
            self.tables[slot][index : index + len(blocks)] = blocks
        for source, target in plan.copies:
            self.pool[target] = list(self.pool[source])
        contexts = []
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            entries = self.read(self.tables[slot], start)
            for at in range(start, start + count):
                entries.append(_chain(entries[-1] if entries else 0, self.tokens[slot][at]))
                self.pool[self.tables[slot][at // self.size]][at % self.size] = entries[-1]
            contexts.append(entries)
        drawn = []
        for row, slot in zip(plan.draw_rows, plan.draw_slots, strict=True):
            drawn.append(_draw(contexts[row], self.choices[slot]))
            self.tokens[slot][len(contexts[row]) :] = drawn[-1:]
        return StepResult(drawn)
