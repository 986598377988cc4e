"""When the command gives up on a `serve` that has taken its halt and then says nothing."""

import contextlib
import os
import subprocess
import sys

import pytest

from killswitch.serve import client
from tests.fleet import untraced

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

SERVE = """
import socket, sys, time
from killswitch.serve import client

def work(seconds, pause):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(pause)

def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

listener = socket.socket(socket.AF_UNIX)
client.reach(sys.argv[1], listener.bind)
listener.listen()
print(flush=True)
caller, _ = listener.accept()
caller.sendall(b"taken\\n")
exec(sys.argv[2])
caller.sendall(b"result\\n")
"""
SILENCES = {
    "starved": ("work(2, 0.01)", b"result"),
    "starved for ever": ("work(600, 0.01)", b""),
    "blocked": ("time.sleep(4)", b""),
    "spinning": ("spin(3)", b""),
}


@pytest.mark.parametrize(("silence", "heard"), SILENCES.values(), ids=SILENCES)
def test_it_waits_only_for_one_that_is_short_of_processor_time(tmp_path, silence, heard):
    inventory = str(tmp_path / "killswitch.yaml")
    os.makedirs(os.path.dirname(address := client.address(inventory)))
    command = [sys.executable, "-c", SERVE, address, silence]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=untraced(os.environ)) as serve:
        try:
            serve.stdout.readline()
            with contextlib.closing(client.ServeCall.to(inventory)) as call:
                assert (call.ask({}, 60), call.listen()) == (b"taken", heard)
        finally:
            serve.kill()
