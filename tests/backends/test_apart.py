"""The second process that works beside real CANN."""

import os
import signal
import sys
import threading
import time

import pytest

from tbe_ops import ToolchainError
from tbe_ops.native.apart import call_apart


def test_one_other_process_answers_whatever_the_work_prints_or_raises():
    worker = call_apart(os.getpid)
    assert call_apart(os.write, 1, b"noise") == 5
    with pytest.raises(ValueError, match="invalid literal"):
        call_apart(int, "x")
    assert call_apart(os.getpid) == worker != os.getpid()


def test_a_process_that_dies_is_reported_and_replaced():
    with pytest.raises(ToolchainError, match="the process that ran exit for tbe-ops has died"):
        call_apart(sys.exit)
    assert call_apart(abs, -2) == 2


def test_the_answer_to_an_interrupted_call_is_not_given_to_the_next(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    call_apart(os.getpid)
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call_apart(time.sleep, 30)
    assert call_apart(abs, -2) == 2
