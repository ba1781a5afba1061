"""Schedules prefill and decode by hand with two LLMEngines, each of which hosts its model in a process.

    python examples/llm_engine.py [MODEL]

Three questions share a preloaded prefix and a batch of two slots. The second joins two steps after the
first, and the third takes whichever slot comes free. The engines could as well be in separate programs:
the decoder needs only the prompt engine's id and address, the request's id, and its first token.
"""

import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.adapters.llm_engine import INVALID_ID, ClusterInfo, LLMEngine, LLMReq

PROMPT_ID, DECODER_ID, PREFIX_ID = 1, 2, 0
BATCH_SIZE, NEW_TOKENS = 2, 10
PREFIX = "These are plain facts from a school book of geography, for pupils who are ten years old.\n"
QUESTIONS = ["The capital of France is", "The longest river in Africa is", "Mount Everest lies in"]
OPTIONS = {
    "llm.batch_mode": "manual",
    "llm.PagedAttentionMaxSeqsNum": str(BATCH_SIZE),
    "llm.PagedAttentionBlocksNum": "32",
}


def answer(prompter: LLMEngine, decoder: LLMEngine, questions: list[list[int]]) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in questions]
    waiting, slots, step = deque(range(len(questions))), [INVALID_ID] * BATCH_SIZE, 0
    while any(len(tokens) < NEW_TOKENS for tokens in answers):
        if waiting and INVALID_ID in slots and step % 2 == 0:
            req_id, index = waiting.popleft(), slots.index(INVALID_ID)
            req = LLMReq(prompt_cluster_id=PROMPT_ID, decoder_cluster_id=DECODER_ID)
            req.SetReqId(req_id)
            req.SetPrefixId(PREFIX_ID)
            answers[req_id] += prompter.RunPrompt([req], [questions[req_id]]).token_ids
            decoder.PullKv(req)
            decoder.MergeKv(req_id, index)
            slots[index] = req_id
        last_tokens = [0 if req_id == INVALID_ID else answers[req_id][-1] for req_id in slots]
        outputs = decoder.RunDecoder(slots, last_tokens)
        for index, req_id in enumerate(slots):
            if req_id != INVALID_ID:
                answers[req_id].append(outputs.token_ids[index])
                if len(answers[req_id]) == NEW_TOKENS:
                    decoder.LLMReqComplete(LLMReq(req_id))
                    slots[index] = INVALID_ID
        step += 1
    return answers


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    file = Path(model, "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(file)) if file.is_file() else Tokenizer.from_pretrained(model)

    def initialize(engine: LLMEngine, role: str) -> None:
        engine.LLMEngineInitialize([model], {"llm.Role": role, **OPTIONS})

    with LLMEngine(PROMPT_ID) as prompter, LLMEngine(DECODER_ID) as decoder:
        with ThreadPoolExecutor() as threads:  # so that both load at once
            list(threads.map(initialize, (prompter, decoder), ("Prompt", "Decoder")))
        peer = ClusterInfo(PROMPT_ID, remote_ip_infos=prompter.listen_ip_infos)
        status, _ = decoder.LinkClusters([peer], timeout=5000)
        if status:
            sys.exit(f"cannot link: {status!s}")

        prefix = LLMReq(prefix_id=PREFIX_ID)
        prompter.PreloadPromptPrefix(prefix, tokenizer.encode(PREFIX).ids)
        questions = [tokenizer.encode(question, add_special_tokens=False).ids for question in QUESTIONS]
        for question, tokens in zip(QUESTIONS, answer(prompter, decoder, questions), strict=True):
            print(f"{question}: {tokenizer.decode(tokens)!r}")
        prompter.ReleasePromptPrefix(prefix)
        decoder.UnlinkClusters([peer])

        for name, engine in (("prompt", prompter), ("decoder", decoder)):
            blocks = engine.FetchLLMEngineStatus()
            print(f"{name}: {blocks.num_free_blocks} of {blocks.num_total_blocks} blocks are free")


if __name__ == "__main__":
    main(*sys.argv[1:2])
