import pytest

from tests.distributed.local import LocalCluster


@pytest.fixture(scope="module")
def shared_cluster(s3, tmp_path_factory, request):
    cluster = LocalCluster(tmp_path_factory.mktemp("cluster"))
    cluster.start_nodes(request.session.testsfailed)
    yield cluster
    cluster.stop_nodes()


@pytest.fixture
def cluster(shared_cluster, request):
    """The shared cluster, restarted after a failure that may have left a job or a dead node."""
    if request.session.testsfailed != shared_cluster.failure_count:
        shared_cluster.stop_nodes()
        shared_cluster.start_nodes(request.session.testsfailed)
    return shared_cluster
