import pytest

from tests.drill.asking import cautions, drill
from tests.fleet import Fleet, wait_until
from tests.managers.contract import Contract, play
from tests.managers.rigs.kubernetes import Kubernetes
from tests.safety.rig import step, succeeded

pytestmark = pytest.mark.timeout(300)

PAUSE = "autoscaling.keda.sh/paused-replicas"
BRIEF = {"grace": "300ms", "settle": "100ms", "deadline": "9s"}


@pytest.fixture(scope="module")
def story(cluster, tmp_path_factory):
    with Fleet() as fleet, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILLSWITCH_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield play(Kubernetes(fleet, cluster))


@pytest.fixture
def rig(fleet, cluster):
    return Kubernetes(fleet, cluster)


class TestContract(Contract):
    pass


def workloads(rig, *resources, role="trading", **keys):
    return rig.entry("any", role, kubernetes=rig.value(*resources, **keys))


def test_each_workload_gets_its_first_count_back_after_two_halts(rig):
    three, pair = rig.add("three", replicas=3), rig.add("pair", workload="StatefulSet")
    rig.add("zero", start=False)
    similar = rig.add("three-b")
    wait_until(lambda: len(three.pids) == 3)
    switch = rig.switch(entries={"desk": workloads(rig, "three", "sts/pair", "deploy/zero")})

    succeeded(switch.halt(1, assets=["BTC"]))
    rig.cluster.api("PATCH", rig.path("Deployment", "three"), {"spec": {"replicas": 1}})
    three.wait_until_up()
    succeeded(switch.halt(2))
    assert (three.pids, pair.pids, similar.running) == ([], [], True)

    succeeded(switch.resume())
    kinds = {"three": "Deployment", "pair": "StatefulSet", "zero": "Deployment"}
    assert [rig.spec(kind, name)["replicas"] for name, kind in kinds.items()] == [3, 1, 0]
    assert (three.running, pair.running) == (True, True)


def test_a_cronjob_is_suspended_with_the_job_that_it_has_made(rig):
    rig.add("nightly", workload="CronJob", start=False)
    rig.add("dormant", workload="CronJob", start=False, suspend=True)
    uid = rig.cluster.api("GET", rig.path("CronJob", "nightly"))["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": uid, "controller": True}
    tonight = rig.add("tonight", workload="Job", metadata={"ownerReferences": [owner]})
    batch, other = rig.add("batch", workload="Job"), rig.add("other", workload="Job")
    switch = rig.switch(entries={"jobs": workloads(rig, "cronjob/nightly", "cronjob/dormant", "job/batch")})

    assert step(succeeded(switch.halt(2)), "jobs").held
    assert (tonight.pids, batch.pids, other.running) == ([], [], True)
    assert rig.spec("CronJob", "nightly")["suspend"]

    succeeded(switch.resume())
    assert [rig.spec("CronJob", name)["suspend"] for name in ("nightly", "dormant")] == [False, True]
    wait_until(lambda: tonight.running and batch.running, "both Jobs to run again")


def test_what_another_controller_manages_is_not_held(rig):
    owner = {"apiVersion": "x.example/v1", "kind": "Bot", "name": "b", "uid": "1", "controller": True}
    instance = {"labels": {"app.kubernetes.io/instance": "desk"}}
    marks = {
        "argo": {"annotations": {"argocd.argoproj.io/tracking-id": "desk:apps/Deployment:x/argo"}},
        "flux": {"labels": {"kustomize.toolkit.fluxcd.io/name": "desk"}},
        "bot": {"ownerReferences": [owner]},
        "may": instance,
        "helm": {**instance, "annotations": {"meta.helm.sh/release-name": "desk"}},
    }
    daemons = [rig.add(name, metadata=metadata) for name, metadata in marks.items()]

    result = succeeded(rig.switch(*marks).halt(2))

    assert all(daemon.gone for daemon in daemons)
    assert [name for name in marks if step(result, name).held] == ["helm"]
    assert ["Argo CD" in step(result, "argo").detail, "Flux" in step(result, "flux").detail] == [True, True]


def test_a_drill_names_the_keeper_and_changes_nothing(rig, controller):
    kept = rig.add("kept", metadata={"labels": {"kustomize.toolkit.fluxcd.io/name": "desk"}})
    rig.switch("kept")
    assert "Flux" in cautions(drill(controller).expect(0))["a kept"]
    assert (kept.running, rig.spec("Deployment", "kept")["replicas"]) == (True, 1)


def test_a_missing_workload_fails_the_step_and_the_others_still_stop(rig):
    present = rig.add("present")
    switch = rig.switch(entries={"desk": workloads(rig, "present", "deployment/misspelt")})
    found = step(switch.halt(2), "desk")
    assert (found.status, "misspelt" in found.detail, present.gone) == ("failed", True, True)
    assert not switch.status().success


def test_a_protected_workload_is_not_stopped_as_part_of_another_daemon(rig):
    watchdog = rig.add("watchdog")
    entries = {
        "desk": workloads(rig, "watchdog", "job/x"),
        "guard": workloads(rig, "watchdog", role="protected"),
    }
    # The inventory itself refuses the two when they are spelt alike.
    del entries["guard"]["kubernetes"]["namespace"]
    assert "protected guard" in step(rig.switch(entries=entries).halt(2), "desk").detail
    assert (watchdog.running, rig.spec("Deployment", "watchdog")["replicas"]) == (True, 1)


def test_a_pod_on_a_silent_node_is_not_called_stopped(rig, monkeypatch):
    stuck = rig.add("stuck")
    monkeypatch.setattr(rig.cluster.kubelet, "frozen", True)
    found = step(rig.switch("stuck").halt(2), "stuck")
    assert (found.status, "terminating" in found.detail, stuck.running) == ("failed", True, True)


@pytest.mark.parametrize("context", ["elsewhere", "viewer", "misspelt"])
def test_a_cluster_that_cannot_be_read_is_unknown(rig, context):
    unread = rig.add(f"unread-{context}")
    switch = rig.switch(entries={"desk": workloads(rig, unread.name, context=context)}, timing=BRIEF)
    assert (step(switch.halt(2), "desk").status, unread.running) == ("unknown", True)


def test_keda_is_paused_and_then_put_back_as_it_was(rig):
    scalers = f"/apis/keda.sh/v1alpha1/namespaces/{rig.namespace}/scaledobjects"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "keda.sh",
        "scope": "Namespaced",
        "names": {"plural": "scaledobjects", "kind": "ScaledObject"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    rig.cluster.api("POST", definitions, {"metadata": {"name": "scaledobjects.keda.sh"}, "spec": definition})
    wait_until(lambda: rig.cluster.api("GET", scalers))
    for name, annotations in {"free": {}, "pinned": {PAUSE: "2"}, "unrelated": {}}.items():
        rig.add(name)
        scaler = {
            "metadata": {"name": name, "annotations": annotations},
            "spec": {"scaleTargetRef": {"name": name}},
        }
        rig.cluster.api("POST", scalers, {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", **scaler})

    def pauses():
        return [
            one["metadata"].get("annotations", {}).get(PAUSE)
            for one in rig.cluster.api("GET", scalers)["items"]
        ]

    switch = rig.switch("free", "pinned")
    succeeded(switch.halt(1, assets=["BTC"]))
    assert step(succeeded(switch.halt(2)), "pinned").held
    assert pauses() == ["0", "0", None]
    succeeded(switch.resume())
    assert pauses() == [None, "2", None]
