"""Says where a cluster is stuck when a test runs out of time.

pytest-timeout prints the stack of each thread, but that of a waiting event loop shows only
``select``. The coroutines' stacks show what the loop is waiting for.
"""

import asyncio
import gc


def waiting_coroutines():
    """The stack of every unfinished asyncio task in this process, as text."""
    tasks = [each for each in gc.get_objects() if type(each) is asyncio.Task and not each.done()]
    return "\n\n".join("\n".join([task.get_name(), *_stack(task.get_coro())]) for task in tasks)


def _stack(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield f"  {frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
        coroutine = coroutine.cr_await
