"""The doctor alone. Its GPU branches run against a stand-in for NVML and the driver."""

import inspect
import json
import resource
import sys
from types import SimpleNamespace

import dask
import pytest

from dask_devbuf._backends import discovery
from dask_devbuf._cli import doctor_machine

GiB = 2**30
PLAIN = {"python": "3.12.1", "dask": "2026.7.1", "distributed": "2026.7.1"}


def card(uuid, name="H100", free=80 * GiB, slices=None):
    return SimpleNamespace(uuid=uuid, name=name, free=free, slices=slices)


class FakeNvml:
    NVML_DEVICE_MIG_ENABLE = 1

    class NVMLError(Exception):
        pass

    NVMLError_LibraryNotFound = type("LibraryNotFound", (NVMLError,), {})
    NVMLError_NoPermission = type("NoPermission", (NVMLError,), {})
    NVMLError_NotFound = type("NotFound", (NVMLError,), {})
    NVMLError_NotSupported = type("NotSupported", (NVMLError,), {})

    def __init__(self):
        slices = {0: card("MIG-c1", "H100 MIG 3g"), 2: card("MIG-c2", "H100 MIG 3g")}
        self.cards = [card("GPU-a1"), card("GPU-a2"), card("GPU-b1", slices=slices)]
        self.broken = None

    def nvmlInit(self):
        if self.broken:
            raise self.broken

    def nvmlShutdown(self):
        pass

    def nvmlSystemGetDriverVersion(self):
        return "580.65"

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        if self.cards[index] is None:
            raise self.NVMLError_NoPermission
        return self.cards[index]

    def nvmlDeviceGetUUID(self, handle):
        return handle.uuid

    def nvmlDeviceGetName(self, handle):
        return handle.name

    def nvmlDeviceGetMemoryInfo(self, handle):
        if handle.free is None:
            raise self.NVMLError_NotSupported
        return SimpleNamespace(total=80 * GiB, free=handle.free)

    def nvmlDeviceGetMigMode(self, handle):
        if handle.slices is None:
            raise self.NVMLError_NotSupported
        return [1, 1]

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        if index not in handle.slices:
            raise self.NVMLError_NotFound
        return handle.slices[index]

    def nvmlDeviceGetGpuInstanceId(self, handle):
        return int(handle.uuid[-1])

    def nvmlDeviceGetComputeInstanceId(self, handle):
        return 0


@pytest.fixture
def machine(monkeypatch):
    """A healthy GPU machine, whose parts a test can change."""
    machine = SimpleNamespace(
        nvml=FakeNvml(),
        driver=discovery.Driver(13000, 3),
        problem=None,
        versions=PLAIN | {"cupy-cuda13x": "14.2.0", "rmm-cu13": "26.10.0"},
    )
    monkeypatch.setitem(sys.modules, "pynvml", machine.nvml)
    monkeypatch.setattr(discovery, "find_driver", lambda: machine.driver)
    monkeypatch.setattr(discovery, "cuda_problem", lambda: machine.problem)
    monkeypatch.setattr(doctor_machine, "libraries", lambda: machine.versions)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return machine


@pytest.fixture
def doctor(run):
    def doctor():
        result = run("doctor", "--json")
        verdict = json.loads(result.stdout)
        findings = verdict["machine"]
        problems = [finding for finding in findings if finding["level"] != "ok"]
        assert all(problem["fix"] for problem in problems)
        assert verdict["ok"] == (result.exit_code == 0)
        return SimpleNamespace(
            ok=verdict["ok"],
            data={finding["check"]: finding["data"] for finding in findings},
            gpus=[finding["data"]["uuid"] for finding in findings if "uuid" in finding["data"]],
            problems=" | ".join(f"{p['detail']} -> {p['fix']}" for p in problems),
        )

    return doctor


def test_real_machine_passes_every_check(doctor):
    found = doctor()
    assert found.ok
    assert found.data.keys() >= {"driver", "libraries", "backend", "ucx", "/dev/shm", "memlock"}
    has_ucx = any("distributed-ucxx" in name for name in doctor_machine.libraries())
    assert ("self" in found.data["ucx"]["transports"]) == has_ucx


@pytest.mark.gpu
def test_real_gpu_is_found(doctor):
    assert doctor().data["backend"] == {"backend": "cuda"}


def test_fake_has_the_names_and_arguments_of_the_real_nvml():
    real = pytest.importorskip("pynvml")
    for name, fake in vars(FakeNvml).items():
        if name.startswith("nvml"):
            inspect.signature(getattr(real, name)).bind(*range(fake.__code__.co_argcount - 1))
        elif name.startswith("NVML"):
            assert hasattr(real, name)


@pytest.mark.parametrize(
    ("visible", "gpus", "problem"),
    [
        (None, "GPU-a1 GPU-a2 MIG-c1 MIG-c2", ""),
        ("1, 0", "GPU-a2 GPU-a1", ""),
        ("GPU-a2", "GPU-a2", ""),
        ("GPU-b", "MIG-c1", ""),
        ("MIG-c2", "MIG-c2", ""),
        ("MIG-GPU-b1/2/0", "MIG-c2", ""),
        ("0,7,1", "GPU-a1", "'7' names no GPU"),
        ("GPU-a", "", "'GPU-a' names 2 GPUs"),
        ("0,GPU-a1", "GPU-a1", "for the second time"),
        ("all", "", "this machine has: 0, 1, MIG-c1, MIG-c2"),
        ("", "", "hides every GPU"),
        ("-1", "", "hides every GPU"),
    ],
)
def test_visible_devices_are_resolved(machine, doctor, monkeypatch, visible, gpus, problem):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = doctor()
    assert found.gpus == gpus.split()
    assert problem in found.problems if problem else not found.problems
    assert found.data["driver"] == {"version": "580.65", "cuda": "13.0"}


def test_forbidden_card_is_skipped_and_shared_memory_has_no_size(machine, doctor):
    machine.nvml.cards = [None, card("GPU-soc", free=None)]
    found = doctor()
    assert (found.gpus, found.data["gpu"]["total"], found.problems) == (["GPU-soc"], None, "")


def test_full_card_is_a_warning(machine, doctor):
    machine.nvml.cards[0].free = GiB
    assert "1.00 GiB free of 80.00 GiB" in doctor().problems


def test_indices_of_unlike_cards_need_the_bus_order(machine, doctor, monkeypatch):
    machine.nvml.cards[1].name = "T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in doctor().problems
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert not doctor().problems


def test_broken_nvml_is_explained(machine, doctor):
    machine.nvml.broken = FakeNvml.NVMLError("Driver/library version mismatch")
    assert "version mismatch -> run nvidia-smi" in doctor().problems


def test_driver_alone_counts_the_gpus(machine, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "3 visible" in run("doctor").output


@pytest.mark.parametrize(
    ("change", "ok", "problem"),
    [
        ({"driver": None, "problem": "no driver"}, True, "NVIDIA_DRIVER_CAPABILITIES"),
        ({"driver": discovery.Driver(12080, 1)}, False, "then install dask-devbuf[cu12]"),
        ({"driver": discovery.Driver(11080, 1), "versions": PLAIN}, True, "CUDA 12 or later"),
        ({"problem": "no module cupy", "versions": PLAIN}, True, "install dask-devbuf[cu13]"),
        ({"versions": PLAIN | {"cupy-cuda12x": "14", "rmm-cu13": "26"}}, True, "are mixed"),
        ({"versions": PLAIN | {"dask": "2026.8.0"}}, True, "dask and distributed"),
    ],
)
def test_problem_comes_with_its_fix(machine, doctor, change, ok, problem):
    vars(machine).update(change)
    found = doctor()
    assert problem in found.problems
    assert found.ok == ok


@pytest.mark.parametrize("config", [{"backend": "cuda"}, {"pool-limit": "lots"}, {"rout": "auto"}])
def test_config_that_cannot_work_is_an_error(machine, run, config):
    machine.problem = "no GPU is visible"
    with dask.config.set({"devbuf": config}):
        result = run("doctor")
    assert result.exit_code == 1
    assert "fix: " in result.output
    assert result.output.endswith("Not ready: 1 error.\n")


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        ("print('transports: tcp self')", "without cuda_copy"),
        ("raise OSError('no usable transports')", "does not start: OSError: no usable transports"),
        ("import time; time.sleep(60)", "did not start in"),
    ],
)
def test_crippled_ucx_is_a_warning(machine, doctor, monkeypatch, program, problem):
    machine.versions["distributed-ucxx-cu13"] = "0.52"
    monkeypatch.setattr(doctor_machine, "UCX_PROBE", program)
    if "sleep" in program:
        monkeypatch.setattr(doctor_machine, "UCX_SECONDS", 0.1)
    found = doctor()
    assert found.ok
    assert problem in found.problems


def test_small_shm_matters_only_to_ucx(monkeypatch):
    monkeypatch.setattr(doctor_machine, "SMALLEST_SHM", 2**60)
    assert "--shm-size" in doctor_machine.check_shm(needed=True).fix
    assert doctor_machine.check_shm(needed=False).level == "ok"


def test_low_memlock_matters_only_to_rdma(monkeypatch, tmp_path):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (65536, 65536))
    monkeypatch.setattr(doctor_machine, "RDMA_DEVICES", tmp_path)
    assert doctor_machine.check_memlock(needed=True).level == "ok"
    (tmp_path / "mlx5_0").mkdir()
    assert "ulimit -l" in doctor_machine.check_memlock(needed=True).fix
