import inspect
import json
import re
import tomllib

import dask.config
import pytest
import yaml
from dask.utils import parse_bytes

import dask_devbuf
from dask_devbuf._options import Options
from tests.helm import programs
from tests.helm.chart import CHART, VALUES_FILES, container, pod_spec, render, template, variables
from tests.helm.programs import ROOT

pytestmark = pytest.mark.slow

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def defaults():
    return render()


@pytest.fixture(scope="module")
def opt_ins():
    return render("values-opt-ins.yaml")


def dask_config(item):
    return dask.config.collect_env({k: v for k, v in variables(item).items() if v is not None})


def admitted(objects):
    """The ports that the NetworkPolicy opens, with the peers of each rule."""
    return [
        (rule.get("from"), [entry["port"] for entry in rule.get("ports", [])])
        for rule in objects["NetworkPolicy/ingress"]["spec"]["ingress"]
    ]


@pytest.mark.parametrize("file", VALUES_FILES)
def test_values_file_passes_strict_lint(file):
    programs.require("helm")
    command = ["helm", "lint", "--strict", CHART, "--values", CHART / file]
    assert "0 chart(s) failed" in programs.run(*command, env=programs.environment()).stdout


def test_chart_deploys_this_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


def test_image_installs_extras_that_exist_and_has_the_pods_user(defaults):
    dockerfile = (ROOT / "helm" / "Dockerfile").read_text()
    extras = re.search(r"^ARG EXTRAS=(.*)", dockerfile, re.MULTILINE)[1].split(",")
    assert set(extras) <= set(PROJECT["optional-dependencies"])
    user = pod_spec(defaults["Deployment/worker"])["securityContext"]["runAsUser"]
    assert f"USER {user}:" in dockerfile


def test_schema_and_defaults_cover_every_plugin_option():
    options = {
        re.sub("_(.)", lambda match: match[1].upper(), name)
        for name in inspect.signature(dask_devbuf.DevbufPlugin).parameters
    }
    assert set(SCHEMA["properties"]["plugin"]["properties"]) == options
    assert set(DEFAULTS["plugin"]) == options


def test_schema_closes_every_section():
    for_a_parent = {"global", "enabled"}

    def check(schema, values):
        assert schema["additionalProperties"] is False
        assert set(schema["properties"]) - for_a_parent == set(values) - for_a_parent
        for name, value in values.items():
            # That one has all the fields of Kubernetes' own.
            if isinstance(value, dict) and value and name != "podSecurityContext":
                check(schema["properties"][name], value)

    check(SCHEMA, DEFAULTS)


@pytest.mark.parametrize("limit", [8 * 2**30, 0.8, "8 GiB", "80%", "auto"])
def test_plugin_options_reach_dask_config_unchanged(limit):
    plugin = {"poolLimit": limit, "stagingLimit": 0, "route": "staged", "spill": False}
    config = dask_config(render(plugin=plugin)["Deployment/worker"])["devbuf"]
    assert config == {
        "backend": "cuda",
        "pool_limit": limit,
        "staging_limit": 0,
        "route": "staged",
        "spill": False,
    }
    assert type(config["pool_limit"]) is type(limit)
    dask_devbuf.DevbufPlugin(**config)


@pytest.mark.parametrize("fuse", [True, False, "always"])
def test_fuse_reaches_the_plugin(fuse):
    with dask.config.set(dask_config(render(plugin={"fuse": fuse})["Deployment/worker"])):
        assert Options.load().fuse == fuse


@pytest.mark.parametrize("switch", [True, False])
def test_rerun_and_host_fallback_reach_the_plugin(switch):
    plugin = {"rerun": switch, "hostFallback": not switch}
    with dask.config.set(dask_config(render(plugin=plugin)["Deployment/worker"])):
        assert (Options.load().rerun, Options.load().host_fallback) == (switch, not switch)


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [(90, 90), (0.5, 0.5), ("90s", 90), ("10 minutes", 600), (False, None), ("off", None)],
)
def test_wait_limit_reaches_the_plugin(limit, seconds):
    with dask.config.set(dask_config(render(plugin={"waitLimit": limit})["Deployment/worker"])):
        assert Options.load().wait_limit == seconds


@pytest.mark.parametrize("option", ["fuse", "hostFallback", "rerun", "waitLimit"])
def test_values_that_lack_an_option_give_the_same_workers(defaults, option):
    # Null removes the key, as --reuse-values does for a release that never had it.
    worker = render(plugin={option: None})["Deployment/worker"]
    assert container(worker) == container(defaults["Deployment/worker"])
    assert (
        not {"fuse", "host_fallback", "rerun", "wait_limit"} & dask_config(worker)["devbuf"].keys()
    )


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"workers": {}}, "workers"),
        ({"plugin": {"pool_limit": "1 GiB"}}, "pool_limit"),
        ({"plugin": {"backend": "gpu"}}, "backend"),
        ({"plugin": {"poolLimit": "lots"}}, "poolLimit"),
        ({"plugin": {"poolLimit": "120%"}}, "poolLimit"),
        ({"plugin": {"poolLimit": 80}}, "poolLimit"),
        ({"plugin": {"stagingLimit": -1}}, "stagingLimit"),
        ({"plugin": {"fuse": "sometimes"}}, "fuse"),
        ({"plugin": {"rerun": "sometimes"}}, "rerun"),
        *(({"plugin": {"waitLimit": bad}}, "waitLimit") for bad in (True, 0, -1, "0s", "soon")),
        ({"worker": {"memory": "16GB"}}, "memory"),
        ({"tls": {"enabled": None}}, "enabled"),
        ({"networkPolicy": {"clients": [{}]}}, "clients"),
        ({"worker": {"gpus": 0}}, "plugin.backend=host"),
        ({"worker": {"memory": "1Gi"}}, "worker.shmSize=1Gi"),
        ({"plugin": {"route": "direct"}}, "ucx.enabled=true"),
        (
            {"ucx": {"enabled": True}, "networkPolicy": {"enabled": False}},
            "Set networkPolicy.enabled=true",
        ),
        ({"ucx": {"rdmaResource": "rdma/hca"}}, "ucx.enabled=false"),
        ({"tls": {"enabled": False, "existingSecret": "mine"}}, "tls.enabled=false"),
        ({"podMonitor": {"enabled": True}}, "networkPolicy.monitors"),
        ({"release": "1st"}, "begin with a letter"),
        ({"workerGroups": {"big": {"gpu": 2}}}, "gpu"),
        ({"workerGroups": {"big": {"plugin": {"poollimit": "1 GiB"}}}}, "poollimit"),
        ({"workerGroups": {"Big": {}}}, "Big"),
        ({"workerGroups": {"worker": {}}}, "workerGroups.worker"),
        ({"workerGroups": {"big": {"memory": "1Gi"}}}, "workerGroups.big.memory=1Gi"),
        ({"workerGroups": {"a": {"gpus": 0, "plugin": {"backend": "cuda"}}}}, "a.gpus=0"),
        ({"workerGroups": {"a": {}, "b": {"daskResources": {"a": 1}}}}, "b.daskResources.a"),
        ({"autoscaling": {"enable": True}}, "enable"),
        ({"autoscaling": {"enabled": True, "minReplicas": 5}}, "minReplicas=5"),
        ({"autoscaling": {"enabled": True}, "release": "r" * 50}, "fullnameOverride"),
        ({"podSecurityContext": {"runAsUsr": 1}}, "runAsUsr"),
        ({"podDisruptionBudget": {"minAvailable": 1}}, "minAvailable"),
        ({"tls": {"certManager": {"enabled": True}, "existingSecret": "a"}}, "existingSecret"),
        ({"tls": {"certManager": {"enabled": True}, "enabled": False}}, "tls.enabled=true"),
        ({"worker": {"noticeSeconds": 5}}, "noticeSeconds"),
        ({"worker": {"podLabels": {"team": "a b"}}}, "team"),
        ({"worker": {"podLabels": {"app.kubernetes.io/name": "a"}}}, "app.kubernetes.io/name"),
        ({"worker": {"extraArgs": ["--nthreads=8"]}}, "worker.extraArgs has --nthreads"),
        ({"worker": {"extraArgs": ["--lifetime 1h"]}}, "with ="),
        ({"worker": {"gpus": 2, "extraArgs": ["--pid-file=a"]}}, "--pid-file"),
        ({"worker": {"gpus": 2, "extraArgs": ["--lifetime"]}}, "needs a value"),
        ({"scheduler": {"extraArgs": ["--port", "1"]}}, "scheduler.extraArgs has --port"),
        ({"scheduler": {"resources": {"limits": {"memory": "1Gi"}}}}, "scheduler.memory"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "worker.gpus"),
        ({"worker": {"volumes": [{"name": "spill", "emptyDir": {}}]}}, "spill"),
        ({"worker": {"spillVolume": {"name": "a", "hostPath": {"path": "/a"}}}}, "spillVolume"),
        ({"worker": {"spillVolume": {"ephemerall": {}}}}, "ephemerall"),
        ({"worker": {"spillVolume": {"emptyDir": {"sizeLimit": "1Gi"}}}}, "worker.spillSize"),
        ({"worker": {"spillVolume": {"emptyDir": {"medium": "Memory"}}}}, "must be on disk"),
        ({"worker": {"resources": {"requests": {"nvidia.com/gpu": 2}}}}, "worker.gpus"),
        ({"worker": {"resources": {"limits": {"cpu": "1500m"}}}}, "below worker.cpu=2"),
        ({"plugin": {"backend": "host"}, "workerGroups": {"a": {}}}, "a.plugin.backend"),
        ({"worker": {"gpuSharing": "timeSlicing"}}, "worker.podsPerGpu"),
        ({"worker": {"podsPerGpu": 4}}, "worker.gpuSharing=none"),
        ({"worker": {"gpuSharing": "mps", "podsPerGpu": 2, "gpus": 2}}, "worker.gpus=1"),
    ],
    ids=str,
)
def test_bad_value_is_refused_by_name(values, named):
    result = template(check=False, **values)
    assert result.returncode != 0
    assert named in result.stderr


@pytest.mark.parametrize("kind", ["NodePort", "LoadBalancer"])
def test_scheduler_is_exposed_only_with_tls_and_without_its_dashboard(kind):
    exposed = {"service": {"type": kind}}
    refusal = template(scheduler=exposed, tls={"enabled": False}, check=False)
    assert refusal.returncode != 0
    assert "tls.enabled=false" in refusal.stderr

    objects = render(scheduler=exposed)
    assert [port["port"] for port in objects["Service/scheduler"]["spec"]["ports"]] == [8786]
    assert [ports for peers, ports in admitted(objects) if not peers] == [["comm"]]


def test_defaults_admit_only_the_release_and_labelled_clients(defaults):
    release = {"app.kubernetes.io/name": "dask-devbuf", "app.kubernetes.io/instance": "trial"}
    assert defaults["Service/scheduler"]["spec"]["type"] == "ClusterIP"
    assert defaults["NetworkPolicy/ingress"]["spec"]["podSelector"] == {"matchLabels": release}
    assert admitted(defaults) == [
        ([{"podSelector": {"matchLabels": release}}], []),
        (
            [{"podSelector": {"matchLabels": {"dask-devbuf/client-of": "trial"}}}],
            ["comm", "comm-0"],
        ),
    ]
    for test in ("Pod/doctor", "Pod/demo"):
        assert release.items() <= defaults[test]["metadata"]["labels"].items()


def test_clients_are_kept_from_workers_that_listen_on_ucx(opt_ins):
    _, (_, client_ports), _ = admitted(opt_ins)
    assert client_ports == ["comm"]


def test_only_workers_ask_for_devices(defaults, opt_ins):
    def devices(item):
        return {k: v for k, v in container(item)["resources"]["limits"].items() if "/" in k}

    assert devices(defaults["Deployment/worker"]) == {"nvidia.com/gpu": 1}
    assert devices(opt_ins["Deployment/worker"]) == {"nvidia.com/gpu": 4, "rdma/hca": 1}
    assert devices(opt_ins["Deployment/scheduler"]) == {}
    assert devices(render("values-cpu.yaml")["Deployment/worker"]) == {}


def test_workers_of_a_pod_each_lead_with_their_own_gpu_and_see_the_rest(opt_ins):
    spec = json.loads(container(opt_ins["Deployment/worker"])["command"][-1])
    visible = [nanny["opts"]["env"]["CUDA_VISIBLE_DEVICES"] for nanny in spec.values()]
    assert visible == ["0,1,2,3", "1,2,3,0", "2,3,0,1", "3,0,1,2"]


def test_dask_limits_fit_inside_the_pods(opt_ins):
    worker = opt_ins["Deployment/worker"]
    spec = json.loads(container(worker)["command"][-1])
    memory = sum(parse_bytes(nanny["opts"]["memory_limit"]) for nanny in spec.values())
    assert memory == parse_bytes("128 GiB") - parse_bytes("8 GiB") - parse_bytes("512 MiB")
    spill = dask.config.get("distributed.worker.memory.max-spill", config=dask_config(worker))
    assert len(spec) * parse_bytes(spill) == parse_bytes("180 GiB")
    volumes = {volume["name"]: volume.get("emptyDir") for volume in pod_spec(worker)["volumes"]}
    assert volumes["shm"] == {"medium": "Memory", "sizeLimit": "8Gi"}
    assert volumes["spill"] == {"sizeLimit": "200Gi"}


def test_grace_period_outlasts_retirement():
    worker = render(worker={"retireSeconds": 900})["Deployment/worker"]
    assert "--timeout=900" in container(worker)["lifecycle"]["preStop"]["exec"]["command"]
    assert pod_spec(worker)["terminationGracePeriodSeconds"] > 900


def test_every_http_port_is_scraped_and_open_to_prometheus(opt_ins):
    served = [
        port["name"]
        for name in ("Deployment/scheduler", "Deployment/worker")
        for port in container(opt_ins[name])["ports"]
        if port["name"].startswith("http")
    ]
    endpoints = opt_ins["PodMonitor/metrics"]["spec"]["podMetricsEndpoints"]
    assert len(served) == 5
    assert [endpoint["port"] for endpoint in endpoints] == served
    assert admitted(opt_ins)[-1][1] == served


def test_existing_secret_replaces_the_generated_one():
    objects = render(tls={"existingSecret": "mine"})
    assert "Secret/tls" not in objects
    for name in ("Deployment/scheduler", "Deployment/worker", "Pod/doctor", "Pod/demo"):
        volumes = pod_spec(objects[name])["volumes"]
        assert [v["secret"]["secretName"] for v in volumes if "secret" in v] == ["mine"]


def test_users_variable_replaces_the_charts():
    worker = render(env=[{"name": "HOME", "value": "/data"}])["Deployment/worker"]
    assert [e["value"] for e in container(worker)["env"] if e["name"] == "HOME"] == ["/data"]


def test_users_text_stays_text():
    text = 'a: "b"\n{{ .Release.Name }} # c'
    objects = render(
        release="true",
        namespace="123",
        image={"pullSecrets": ["no"]},
        worker={"podAnnotations": {"note": text}},
        env=[{"name": "NOTE", "value": text}],
    )
    worker = objects["Deployment/worker"]
    assert worker["metadata"]["namespace"] == "123"
    assert worker["metadata"]["labels"]["app.kubernetes.io/instance"] == "true"
    assert worker["spec"]["template"]["metadata"]["annotations"]["note"] == text
    assert pod_spec(worker)["imagePullSecrets"] == [{"name": "no"}]
    assert variables(worker)["NOTE"] == text


@pytest.mark.parametrize(
    ("required", "outcome"),
    [("", pytest.skip), ("ucx", pytest.skip), ("ucx,kubernetes", pytest.fail)],
)
def test_missing_program_skips_unless_kubernetes_is_required(monkeypatch, required, outcome):
    monkeypatch.setenv("DEVBUF_REQUIRE", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="absent") as raised:
        programs.require("absent-program")
    assert raised.type is outcome.Exception
