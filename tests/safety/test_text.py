import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from killswitch.text import count, fold, printable, seconds
from killswitch.threads import in_thread


@given(st.text())
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()


def test_control_characters_are_shown_and_long_text_is_cut():
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"
    assert printable("x" * 50, limit=10) == "xxxxxxx..."


def test_numbered_names_fold_into_ranges():
    assert fold(["ld08", "ld07", "ld10", "broker", "a1.x", "a2.x"]) == [
        "ld[07-08]",
        "ld10",
        "broker",
        "a[1-2].x",
    ]


def test_counts_and_durations_read_naturally():
    assert [count(1, "step"), count(2, "step"), seconds(10.0), seconds(0.5)] == [
        "1 step",
        "2 steps",
        "10s",
        "0.5s",
    ]


async def test_work_on_a_thread_gives_its_value_or_its_error():
    assert await in_thread(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        await in_thread(lambda: 1 / 0)


def test_a_loop_ends_without_waiting_for_work_that_hangs():
    hang = threading.Event()

    async def start():
        return in_thread(hang.wait)

    assert not asyncio.run(start()).done()
    hang.set()
