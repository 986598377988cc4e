"""A stand-in for a node: each pod's command runs as a real process on one server."""

import signal
import subprocess
import threading
import time

from tests.fleet.processes import signal_all

_READY = {"type": "Ready", "status": "True"}


class Kubelet:
    def __init__(self, api, node):
        self._api, self._node = api, node
        self._launched, self._termed = {}, {}
        self.frozen = False
        """Like a node that has lost its network: pods stay as they are."""
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._over.set()
        self._thread.join()
        for process in self._launched.values():
            process.kill()
            process.wait()

    def _run(self):
        while not self._over.wait(0.15):
            for pod in [] if self.frozen else self._api("GET", "/api/v1/pods")["items"]:
                meta = pod["metadata"]
                path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
                if "deletionTimestamp" in meta:
                    self._stop(pod, path)
                elif meta["uid"] not in self._launched:
                    self._start(pod, path)

    def _start(self, pod, path):
        # As in a container, the end of its first process is the end of all.
        contained = ["unshare", "--pid", "--fork", "--kill-child", "tini", "--"]
        command = self._node.argv([*contained, *pod["spec"]["containers"][0]["command"]])
        self._launched[pod["metadata"]["uid"]] = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._api("PATCH", f"{path}/status", {"status": {"phase": "Running", "conditions": [_READY]}})

    def _stop(self, pod, path):
        meta = pod["metadata"]
        process = self._launched.get(meta["uid"])
        if not process or process.poll() is not None:
            self._api("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
            self._api("DELETE", f"{path}?gracePeriodSeconds=0")
        elif meta["uid"] not in self._termed:
            self._termed[meta["uid"]] = time.monotonic()
            signal_all(_first_process(process), signal.SIGTERM)
        elif time.monotonic() > self._termed[meta["uid"]] + meta["deletionGracePeriodSeconds"]:
            signal_all(_first_process(process), signal.SIGKILL)


def _first_process(process):
    """tini, below nsenter and unshare."""
    return [pid for unshare in _children(process.pid) for pid in _children(unshare)]


def _children(pid):
    return map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split())
