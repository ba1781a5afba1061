"""The real front end, on HTTP and gRPC, over a runner that says what it is told to."""

from __future__ import annotations

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Sequence

import uvicorn
import uvloop

from coordinator import limits
from coordinator.frontend.grpc import InferenceService
from coordinator.frontend.http.app import create_app
from coordinator.frontend.http.direct_writes import DirectHttpProtocol
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.job import AbortChoice, AbortJob, Job, JobEnd, OutputBatch, PromptResult
from kvrelay_common.rpc import RpcServer
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

MODEL = "scripted"
MAX_MODEL_LEN = 4096
CACHED_TOKENS = 1
ROUTE = inference_pb2.Route(prompt_node="prompt-0", decode_node="decode-0", kv_bytes=2**33, attempts=1)


def scripted_logprob(token_id: int, alternatives: int) -> common_pb2.TokenLogprob:
    """The token itself is likeliest, then ids 100 and up."""
    return common_pb2.TokenLogprob(
        token_id=token_id,
        logprob=-0.5,
        top_token_ids=[token_id, *range(100, 120)][:alternatives],
        top_logprobs=[-0.5 - rank for rank in range(alternatives)],
    )


class ScriptedRunner:
    """A JobRunner that gives each choice one token of its script in each turn of the loop."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self.reset()

    def reset(self) -> None:
        self.max_model_len = MAX_MODEL_LEN
        self.jobs: list[Job] = []
        self.tasks: list[asyncio.Task] = []
        self.abort_outcomes: list[str] = []
        self._running: dict[int, tuple[asyncio.Task, dict[int, list[int]]]] = {}
        self.prefixes: dict[int, node_pb2.Prefix] = {}
        self.room_for_jobs = limits.MAX_QUEUED_REQUESTS
        # When the script runs out, a job fails with this, or else hangs.
        self.failure: RelayError | None = None
        self._turns: list[str] = []
        self.say("Hello there.")

    def say(self, *outputs: str | Sequence[int], then_end: bool = True) -> None:
        """Choice i gives outputs[i], going round."""
        end = self._tokenizer.eos_token_ids[:1] if then_end else ()
        self._scripts = [
            [*(self._tokenizer.encode(each, False) if isinstance(each, str) else each), *end]
            for each in outputs
        ]

    def say_in_turn(self, *outputs: str) -> None:
        """Each of the next jobs gives the next of these."""
        self._turns = list(outputs)

    @property
    def running(self) -> int:
        return sum(not task.done() for task in self.tasks)

    @property
    def last_prompt(self) -> str:
        return self._tokenizer.decode(self.jobs[-1].prompt.token_ids)

    async def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        if prefix_id not in self.prefixes:
            raise RelayError(Reason.UNKNOWN_PREFIX, f"no prefix has the id {prefix_id}.", "prefix_id")
        return self.prefixes[prefix_id]

    def connect(self, deliver: Callable[[OutputBatch], None]) -> None:
        self._deliver = deliver

    def send(self, messages) -> None:
        for message in messages:
            if isinstance(message, Job):
                self._start(message)
            elif isinstance(message, AbortChoice) and message.job_id in self._running:
                del self._running[message.job_id][1][message.choice]
            elif isinstance(message, AbortJob) and message.job_id in self._running:
                self.abort_outcomes.append(message.outcome)
                self._running.pop(message.job_id)[0].cancel()

    def _start(self, job: Job) -> None:
        if len(self.jobs) >= self.room_for_jobs:
            self._end(job, RelayError(Reason.OVERLOADED, "the queue is full."))
            return
        if self._turns:
            self.say(self._turns.pop(0))
        scripts = {choice: self._scripts[choice % len(self._scripts)] for choice in range(job.choices)}
        self.jobs.append(job)
        self.tasks.append(asyncio.create_task(self._run(job, scripts)))
        self._running[job.id] = self.tasks[-1], scripts
        self._deliver(OutputBatch(accepted_job_ids=[job.id]))

    def _end(self, job: Job, error: RelayError | None = None) -> None:
        self._running.pop(job.id, None)
        self._deliver(OutputBatch(ends=[JobEnd(job.id, ROUTE, error)]))

    async def _run(self, job: Job, scripts: dict[int, list[int]]) -> None:
        spec = job.sampling
        scored = job.prompt.token_ids[1:] if spec.HasField("prompt_logprobs") else []
        logprobs = [scripted_logprob(each, spec.prompt_logprobs) for each in scored]
        prompts = [PromptResult(job.id, CACHED_TOKENS, logprobs)]
        for index in range(spec.max_tokens):
            await asyncio.sleep(0)
            for choice, script in list(scripts.items()):
                if index == len(script):
                    return self._end(job, self.failure) if self.failure else await asyncio.Future()
                token = script[index]
                finish = node_pb2.FINISH_LENGTH if index + 1 == spec.max_tokens else node_pb2.FINISH_NONE
                if token in spec.stop_token_ids:
                    finish = node_pb2.FINISH_STOP
                if finish:
                    del scripts[choice]
                logprob = scripted_logprob(token, spec.logprobs) if spec.HasField("logprobs") else None
                self._deliver(OutputBatch([], prompts, [(job.id, choice, index, token, finish, logprob)]))
                prompts = []
            if not scripts:
                break
        return self._end(job)


class ScriptedServer:
    """Serves from a thread of its own, on loopback ports, until it is closed."""

    def __init__(self, tokenizer: ModelTokenizer, names: Sequence[str] = (MODEL,)) -> None:
        self.tokenizer = tokenizer
        self.runner = ScriptedRunner(tokenizer)
        self.processor = RequestProcessor(tokenizer, self.runner, names, "scripted/source")
        self.app = create_app(self.processor)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        config = uvicorn.Config(
            self.app, http=DirectHttpProtocol, log_config=None, timeout_graceful_shutdown=1
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()), daemon=True)
        self._thread.start()
        eventually(lambda: self._http.started)

    async def _serve(self) -> None:
        rpc = RpcServer("127.0.0.1", 0, "--grpc-port", max_request_bytes=limits.MAX_BODY_BYTES)
        rpc.add(inference_pb2.DESCRIPTOR.services_by_name["Inference"], InferenceService(self.processor))
        self.grpc_address = f"127.0.0.1:{rpc.port}"
        await rpc.start()
        await self._http.serve([self._socket])
        await rpc.stop()

    def close(self) -> None:
        self._http.should_exit = True
        self._thread.join()


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
