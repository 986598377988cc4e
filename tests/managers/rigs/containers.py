"""The real dockerd and podman, inside a server's namespaces, with no network and no registry."""

import contextlib
import re
import signal
from pathlib import Path

from tests.fleet import require, wait_until
from tests.fleet.processes import signal_all
from tests.managers.rigs.base import Rig

_DOCKERD = ["dockerd", "--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
_DOCKERD += ["--storage-driver=vfs", "--exec-opt=native.cgroupdriver=cgroupfs", "--shutdown-timeout=1"]
_CONTAINERD = "/run/containerd/containerd.sock"
_STORAGE = '[storage]\ndriver="vfs"\nrunroot="/run/containers"\ngraphroot="/var/lib/containers/storage"\n'
_CONTAINERS = """\
[containers]
cgroups="disabled"
default_sysctls=[]
default_ulimits=["nofile=1024:1024", "nproc=4096:4096"]
log_driver="k8s-file"
[engine]
cgroup_manager="cgroupfs"
events_logger="none"
runtime="crun"
"""
# The image is only links. The server's /usr and /srv are mounted in, so the samples run as they are.
_IMAGE = """
cd "$(mktemp -d)" && chmod 755 .
for folder in bin lib lib64; do ln -s usr/$folder $folder; done
tar -c . | "$0" import - box
"""


class Inside:
    """A server whose `pids` also sees into its containers."""

    def __init__(self, server):
        self._server = server

    def __getattr__(self, name):
        return getattr(self._server, name)

    def pids(self, pattern):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                line = (folder / "cmdline").read_text(errors="replace").replace("\0", " ")
                if re.search(pattern, line) and self._is_below(int(folder.name)):
                    found.append(int(folder.name))
        return sorted(found)

    def _is_below(self, pid):
        if Path(f"/proc/{pid}/ns/uts").samefile(f"/proc/{self._server.pid}/ns/uts"):
            return True
        while pid > 1 and pid != self._server.pid:
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        return pid > 1


class Docker(Rig):
    # A systemd server has a cgroup tree of its own, which goes when it does.
    key, engine, policy, options = "docker", "docker", "always", (("systemd", True),)

    def __init__(self, fleet, flags=(), **options):
        require("systemd", self.engine)
        super().__init__(fleet, **options)
        self.node, self.flags = Inside(self.server), flags
        # podman and containerd write in these, which a server otherwise shares with the machine.
        mounts = "mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs /opt"
        self.server.run(f"[ -e /opt/ours ] || {{ {mounts} && : >/opt/ours; }}")
        self.start_engine()
        self.server.run(["sh", "-ec", _IMAGE, self.engine])

    def start_engine(self):
        """containerd runs apart from dockerd, as their packages have it."""
        if not self.server.pids("^containerd$"):
            self.server.spawn(["containerd"])
            wait_until(self.server.path(_CONTAINERD).exists, "containerd", 90)
        self.server.spawn([*_DOCKERD, f"--containerd={_CONTAINERD}", *self.flags])
        wait_until(lambda: self.server.run("docker version", check=False).returncode == 0, "dockerd", 90)

    def stop_engine(self):
        signal_all(self.server.pids("^dockerd "), signal.SIGTERM)
        wait_until(lambda: not self.server.pids("^dockerd "), "dockerd to end", 90)

    def control(self, *arguments):
        return self.server.run([self.engine, *arguments]).stdout.strip()

    def policy_of(self, name):
        policy = "{{.HostConfig.RestartPolicy.Name}}:{{.HostConfig.RestartPolicy.MaximumRetryCount}}"
        return self.control("inspect", "--format", policy, name)

    def declare(self, daemon, start, policy=None, flags=()):
        self.control(
            *(("run", "--detach") if start else ("create",)),
            *(f"--name={daemon.name}", "--network=none", f"--restart={policy or self.policy}", *flags),
            *("--volume=/usr:/usr:ro", "--volume=/srv:/srv", "box", "/usr/bin/tini", daemon.start_command),
        )

    def provoke(self):
        """dockerd starts every container whose policy is `always`, even one that was stopped."""
        self.stop_engine()
        self.start_engine()

    def value(self, name):
        return {"container": name, "engine": self.engine}


class Podman(Docker):
    # Debian's podman cannot change a policy, so a container with none is the one that it can hold.
    engine, policy = "podman", "no"

    def start_engine(self):
        self.server.write("/etc/containers/storage.conf", _STORAGE)
        self.server.write("/etc/containers/containers.conf", _CONTAINERS)

    def provoke(self):
        self.control("start", "--all", "--filter=restart-policy=always")
