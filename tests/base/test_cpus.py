import pytest

from tests.models.python_backend.models import ask, number, serve
from tests.server.runtime.models import scaling, write_onnx
from workbench._base import cpus


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Makes this a machine of 64 cores, with the given control groups."""

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        cpus._quotas.cache_clear()

    monkeypatch.setattr(cpus, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "_visible_cores", lambda: 64)
    yield make
    cpus._quotas.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {}, 64),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/hub/user\n", {"hub/cpu.max": "300000 100000", "hub/user/cpu.max": "max 100000"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/hidden\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_quota_bounds_the_cores(container, membership, files, cores):
    container(membership, files)
    assert cpus.core_count() == cores


def test_models_get_threads_by_the_quota(container, server, monkeypatch):
    container("0::/\n", {"cpu.max": "600000 100000\n"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write_onnx(server.repository, "net", scaling(2), "instance_group { count: 2 }")
    server.load("net")
    assert [each.threads for each in server._core._runtime.route("net", 1).plan.placements] == [
        3,
        3,
    ]
    code = """
    import os
    class TritonPythonModel:
        def execute(self, requests):
            threads = np.int32([int(os.environ["OMP_NUM_THREADS"])])
            return [pb.InferenceResponse([pb.Tensor("Y", threads)])]
    """
    serve(server, "threads", code)
    assert number(ask(server, "threads", 0)) == 6
    monkeypatch.setenv("OMP_NUM_THREADS", "9")
    assert cpus.thread_limits("OMP_NUM_THREADS") == {"OMP_NUM_THREADS": "9"}
