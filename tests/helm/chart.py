"""Rendering the chart."""

import json

import yaml

from tests.helm.programs import ROOT, environment, require, run

CHART = ROOT / "helm" / "dask-devbuf"
VALUES_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
DASK_CLUSTER = ROOT / "helm" / "daskcluster.yaml"


def template(file="values.yaml", *, release="trial", namespace="lab", check=True, **values):
    require("helm")
    return run(
        *("helm", "template", release, CHART, "--namespace", namespace),
        *("--values", CHART / file, "--values", "-"),
        input=json.dumps(values),
        env=environment(),
        check=check,
    )


def render(file="values.yaml", **values):
    """Return the chart's objects by kind and component, as in ``"Deployment/worker"``."""
    return {
        f"{item['kind']}/{item['metadata']['labels']['app.kubernetes.io/component']}": item
        for item in yaml.safe_load_all(template(file, **values).stdout)
        if item
    }


def pod_spec(item):
    return item["spec"] if item["kind"] == "Pod" else item["spec"]["template"]["spec"]


def container(item):
    [only] = pod_spec(item)["containers"]
    return only


def variables(item):
    return {entry["name"]: entry.get("value") for entry in container(item)["env"]}
