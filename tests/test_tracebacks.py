import weakref

import numpy as np

from dask_devbuf._tracebacks import drop_locals


def test_an_error_and_its_causes_let_go_of_their_frames_locals():
    def fail(array):
        raise KeyError

    def wrap(array):
        try:
            fail(array.pop())
        except KeyError as error:
            raise ExceptionGroup("both", [error]) from None

    arrays = [np.ones(1)]
    reference = weakref.ref(arrays[0])
    try:
        wrap(arrays)
    except ExceptionGroup as error:
        assert reference() is not None
        drop_locals(error)
        assert reference() is None


def test_a_suspended_generator_in_the_traceback_goes_on():
    def generator():
        try:
            raise KeyError
        except KeyError as error:
            yield error
        yield "more"

    running = generator()
    drop_locals(next(running))
    assert next(running) == "more"
