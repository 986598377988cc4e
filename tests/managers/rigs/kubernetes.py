"""The real etcd, kube-apiserver and kube-controller-manager on loopback, from `make test-kubernetes`."""

import json
import ssl
import urllib.error
import urllib.request

import pytest

from tests.fleet import wait_until
from tests.managers.rigs.base import TOOLS, Rig
from tests.managers.rigs.containers import Inside
from tests.managers.rigs.kubelet import Kubelet

BIN = TOOLS.resolve() / "kubernetes/bin"
CONFIG = "/srv/kube config"
_TOKENS = "admin-token,admin,1,system:masters\nviewer-token,viewer,2,viewers\n"
_KINDS = {"Deployment": "apps", "StatefulSet": "apps", "Job": "batch", "CronJob": "batch"}


class Cluster:
    def __init__(self, fleet):
        if not (BIN / "kube-apiserver").exists():
            pytest.skip("needs kube-apiserver (make test-kubernetes)")
        self._server = fleet.server("control", share=[BIN])
        self.url = f"https://{self._server.address}:6443"
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        self._start(self._server.address)
        self.node = fleet.server("node")
        self.kubelet = Kubelet(self.api, self.node)

    def _start(self, address):
        server, etcd = self._server, f"http://{address}:2379"
        server.write("/srv/tokens", _TOKENS)
        server.run("ssh-keygen -q -t ecdsa -m PEM -N '' -f /srv/key")
        peers = f"--listen-peer-urls=http://{address}:2380"
        clients = [f"--{verb}-client-urls={etcd}" for verb in ("listen", "advertise")]
        server.spawn([BIN / "etcd", "--data-dir=/srv/etcd", peers, *clients])
        server.spawn(
            f"{BIN}/kube-apiserver --etcd-servers={etcd} --bind-address={address} --cert-dir=/srv/certs"
            f" --advertise-address={address} --endpoint-reconciler-type=none --token-auth-file=/srv/tokens"
            " --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount"
            " --service-account-issuer=test --service-account-key-file=/srv/key"
            " --service-account-signing-key-file=/srv/key --service-cluster-ip-range=10.0.0.0/24"
        )
        wait_until(self._is_ready, "kube-apiserver", 200)
        server.write(CONFIG, self.kubeconfig("default", current="prod"))
        server.spawn(
            f"{BIN}/kube-controller-manager --kubeconfig='{CONFIG}' --secure-port=0 --leader-elect=false"
            " --controllers=deployment,replicaset,statefulset,job,cronjob"
        )

    def _is_ready(self):
        try:
            return self.api("GET", "/readyz")
        except OSError:
            return False

    def kubeconfig(self, namespace, current="elsewhere"):
        contexts = {"prod": ("ours", "admin"), "viewer": ("ours", "viewer"), "elsewhere": ("dead", "admin")}
        urls = {"ours": self.url, "dead": self.url.replace(":6443", ":1")}
        document = {
            "current-context": current,
            "clusters": [
                {"name": name, "cluster": {"server": url, "insecure-skip-tls-verify": True}}
                for name, url in urls.items()
            ],
            "users": [{"name": name, "user": {"token": f"{name}-token"}} for name in ("admin", "viewer")],
            "contexts": [
                {"name": name, "context": {"cluster": cluster, "user": user, "namespace": namespace}}
                for name, (cluster, user) in contexts.items()
            ],
        }
        return json.dumps(document)

    def api(self, method, path, body=None):
        """The answer, or None if there is no such object."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer admin-token", "Content-Type": kind}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers, method=method
        )
        try:
            with urllib.request.urlopen(request, context=self._tls, timeout=30) as answer:
                return json.load(answer) if path.startswith("/api") else answer.read()
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404:
                    return None
                raise OSError(error.read()) from None


class Kubernetes(Rig):
    """A server with kubectl, and a namespace of its own."""

    key = "kubernetes"

    def __init__(self, fleet, cluster):
        super().__init__(fleet, share=[BIN])
        self.cluster, self.node = cluster, Inside(cluster.node)
        self.namespace = f"desk-{self.server.number}"
        cluster.api("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.server.write(CONFIG, cluster.kubeconfig("default"))
        self.server.path("/usr/local/sbin/kubectl").symlink_to(BIN / "kubectl")

    def path(self, kind, name=""):
        return f"/apis/{_KINDS[kind]}/v1/namespaces/{self.namespace}/{kind.lower()}s/{name}"

    def spec(self, kind, name):
        return self.cluster.api("GET", self.path(kind, name))["spec"]

    def declare(self, daemon, start, workload="Deployment", metadata=(), **spec):
        labels = {"app": daemon.name}
        container = {"name": "main", "image": "none", "command": [daemon.start_command]}
        pod = {"nodeName": "node", "terminationGracePeriodSeconds": 600, "containers": [container]}
        template = {"metadata": {"labels": labels}, "spec": pod}
        if workload.endswith("Job"):
            pod["restartPolicy"] = "Never"
            body = {"template": template}
            if workload == "CronJob":
                body = {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": body}}
        else:
            body = {"replicas": int(start), "selector": {"matchLabels": labels}, "template": template}
        document = {"metadata": {"name": daemon.name, **dict(metadata)}, "spec": body | spec}
        self.cluster.api("POST", self.path(workload), document)

    def value(self, name, *more, context="prod"):
        resources = [name if "/" in name else f"deployment/{name}", *more]
        return {"context": context, "namespace": self.namespace, "kubeconfig": CONFIG, "resources": resources}
