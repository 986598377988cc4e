import pytest

from tests.fleet import Fleet, require
from tests.managers.rigs.kubernetes import Cluster


@pytest.fixture(scope="session")
def cluster():
    require("fleet")
    with Fleet() as fleet:
        cluster = Cluster(fleet)
        yield cluster
        cluster.kubelet.close()
