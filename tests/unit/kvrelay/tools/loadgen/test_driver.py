import asyncio
import time

import pytest

from kvrelay.tools.loadgen.driver import closed_loop, open_loop


async def test_a_closed_loop_keeps_its_number_in_flight():
    in_flight, seen = set(), []

    async def send(number):
        in_flight.add(number)
        seen.append(len(in_flight))
        await asyncio.sleep(0)
        in_flight.remove(number)
        return number

    assert sorted(await closed_loop(range(7), send, 3)) == list(range(7))
    assert seen == [1, 2, 3, 3, 3, 3, 3]


async def test_an_open_loop_waits_for_no_reply_and_reports_its_lag():
    last_sent = asyncio.Event()

    async def send(number):
        if number == 2:
            last_sent.set()
        await last_sent.wait()
        return number

    overdue = time.perf_counter() - 5
    results, lag = await open_loop(((overdue, number) for number in range(3)), send)
    assert results == [0, 1, 2] and lag >= 5


@pytest.mark.parametrize(
    "run",
    [
        lambda send: closed_loop(range(100), send, 2),
        lambda send: open_loop(((0, number) for number in range(100)), send),
    ],
)
async def test_an_error_ends_the_load_and_cancels_what_is_in_flight(run):
    sent, ended = [], []

    async def send(number):
        sent.append(number)
        try:
            if number == 1:
                raise ValueError("void")
            await asyncio.Event().wait()
        finally:
            ended.append(number)

    with pytest.raises(ValueError, match="void"):
        await run(send)
    assert sorted(ended) == sent == [0, 1]
