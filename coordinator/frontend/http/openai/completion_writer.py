"""The replies of /v1/completions."""

from __future__ import annotations

from collections import defaultdict

from coordinator.frontend.http.openai.bodies import CompletionBody
from coordinator.frontend.http.openai.logprobs import CompletionLogprobs, prompt_logprobs
from coordinator.frontend.http.openai.reply_writer import Json, ReplyWriter
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.request_processor import RequestProcessor


class CompletionWriter(ReplyWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generator: RequestProcessor, generation: OutputStream, body: CompletionBody) -> None:
        super().__init__(generator, generation, body)
        self._echoes = body.echo
        self._wants_logprobs = body.logprobs is not None
        names, shown = self._names, generator.text.token_bytes(body.skip_special_tokens is not False)
        self._logprobs: dict[int, CompletionLogprobs] = defaultdict(lambda: CompletionLogprobs(names, shown))

    def whole_choice(self, answer: Delta) -> Json:
        choice = self._choice(answer)
        if self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(answer.prompt, self._names)
        return choice

    def chunks(self, delta: Delta) -> list[Json]:
        return [{"choices": [self._choice(delta)]}]

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._wants_logprobs:
            echoed = delta.prompt if self._echoes and delta.is_first else None
            choice["logprobs"] = self._logprobs[delta.index].write(delta.logprobs, echoed)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = (each for each in delta.prompt.token_ids)
        return choice
