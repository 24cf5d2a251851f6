"""Rendering the chart."""

import json
import re

import pytest
import yaml

from tests.helm.programs import ROOT, environment, require, run

CHART = ROOT / "helm" / "dask-devbuf"
VALUES_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
#: The commit of the first release, whose values and installations must go on working.
RELEASED = "cad25fd"
DASK_CLUSTER = ROOT / "helm" / "daskcluster.yaml"


def template(
    file="values.yaml", *, release="trial", namespace="lab", check=True, chart=CHART, **values
):
    require("helm")
    return run(
        *("helm", "template", release, chart, "--namespace", namespace),
        *("--values", chart / file, "--values", "-"),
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


def recipes():
    """The values of each recipe in the docs, by its heading."""
    page = (ROOT / "docs" / "kubernetes.md").read_text()
    sections = re.findall(r"^### ([^\n]*)\n(?:(?!^#).)*?```yaml\n(.*?)```", page, re.M | re.S)
    return {heading: yaml.safe_load(values) for heading, values in sections}


def released_chart(directory):
    archive = directory / "released.tar"
    command = "git", "archive", f"--output={archive}", RELEASED, "helm/dask-devbuf"
    if run(*command, cwd=ROOT, check=False).returncode:
        pytest.skip(f"needs the history back to {RELEASED}")
    run("tar", "--extract", "--file", archive, cwd=directory)
    return directory / "helm" / "dask-devbuf"
