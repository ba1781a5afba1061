"""An OpenAI-compatible server that computes nothing. A long prompt holds up every stream."""

import argparse
import asyncio
import functools
import json
import subprocess
import sys
import time

from aiohttp import web

parser = argparse.ArgumentParser()
for flag in ("--host", "--port", "--word", "--stall", "--cached-from"):
    parser.add_argument(flag)
flags = parser.parse_args()


async def models(request):
    return web.json_response({"data": [{"id": "stand-in"}]})


async def complete(request):
    body = await request.json()
    words = len(body["prompt"].split())
    if flags.stall and words > 90:
        time.sleep(float(flags.stall))
    response = web.StreamResponse()
    await response.prepare(request)
    cached = words if flags.cached_from and words >= int(flags.cached_from) else 0
    usage = {"completion_tokens": body["max_tokens"], "prompt_tokens_details": {"cached_tokens": cached}}
    events = [{"choices": [{"text": flags.word}]}] * body["max_tokens"]
    for event in [
        *events,
        {"choices": [{"finish_reason": "length"}], "usage": usage | {"prompt_tokens": words}},
    ]:
        await asyncio.sleep(0.005)
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
    return response


worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
announce = functools.partial(print, flush=True)
announce(f"worker {worker.pid}")
app = web.Application()
app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
web.run_app(app, host=flags.host, port=int(flags.port), handler_cancellation=True, print=announce)
