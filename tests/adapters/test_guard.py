"""`guard` ends work under way. How soon is in benchmarks/gate.py."""

import asyncio
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from killswitch.adapters import guard
from killswitch.gate import StopInterrupt
from killswitch.session import Session
from tests.safety.gate.world import record, script


async def test_it_cancels_a_task_and_leaves_it_fit_to_go_on(protocol):
    async def stubborn():
        async with guard("scribe"):
            protocol.acknowledge_stop("ana", "scribe", "looping")
            try:
                await asyncio.sleep(100)
            except asyncio.CancelledError:
                await asyncio.sleep(100)

    with pytest.raises(StopInterrupt, match="looping"):
        await stubborn()
    assert asyncio.current_task().cancelling() == 0
    async with guard("another"):
        await asyncio.sleep(0.2)


def test_it_breaks_off_a_wait_in_the_main_thread_for_the_outer_of_two(protocol):
    def work():
        with Session("outer").calling(), guard(), Session("inner").calling(), guard():
            protocol.acknowledge_stop("ana", "outer")
            time.sleep(100)

    with pytest.raises(StopInterrupt, match="outer"):
        work()
    assert signal.getsignal(signal.SIGURG) is signal.SIG_DFL


def test_it_ends_a_loop_in_another_thread():
    def work():
        with guard():
            record(3)
            while True:
                time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool, pytest.raises(StopInterrupt, match="agent freeze"):
        pool.submit(work).result()
    with pytest.raises(StopInterrupt), guard():
        pytest.fail("it began during a freeze")


@pytest.mark.parametrize(("ends", "code"), [(True, 2), (False, 0)])
def test_it_ends_the_process_whatever_the_block_does(ends, code):
    source = f"""
        import contextlib, time
        from killswitch.adapters import guard
        from killswitch.gate import StopProtocol
        with contextlib.suppress(BaseException), guard("scribe", end_process={ends}):
            StopProtocol().acknowledge_stop("ana", "scribe")
            for _ in range(2):
                with contextlib.suppress(BaseException):
                    time.sleep(100)
    """
    assert subprocess.run(script(source), capture_output=True).returncode == code
