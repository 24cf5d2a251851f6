import asyncio

from tests.hangs import waiting_coroutines


def test_a_stuck_coroutine_is_named_with_what_it_waits_for():
    async def stuck():
        await asyncio.Event().wait()

    async def look():
        task = asyncio.create_task(stuck())
        await asyncio.sleep(0)
        text = waiting_coroutines()
        task.cancel()
        return text

    text = asyncio.run(look())
    assert "<locals>.stuck\n" in text and "in Event.wait" in text
