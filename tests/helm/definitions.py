"""The custom resources that the chart makes, with only the fields that it uses.

The names and types are those of the Prometheus operator's, KEDA's and cert-manager's definitions.
To test against those themselves, put their files in a folder and name it in DEVBUF_DEFINITIONS.
"""

import os
from pathlib import Path

import yaml

TEXT, NUMBER, SWITCH = ({"type": kind} for kind in ("string", "integer", "boolean"))
TEXTS = {"type": "object", "additionalProperties": TEXT}


def fields(**properties):
    return {"type": "object", "properties": properties}


def many(item):
    return {"type": "array", "items": item}


def one_of(*choices):
    return TEXT | {"enum": list(choices)}


_SCALE_DOWN = fields(
    stabilizationWindowSeconds=NUMBER | {"maximum": 3600},
    policies=many(fields(type=TEXT, value=NUMBER, periodSeconds=NUMBER)),
)
SPECS = {
    ("monitoring.coreos.com", "v1", "PodMonitor"): fields(
        selector=fields(matchLabels=TEXTS), podMetricsEndpoints=many(fields(port=TEXT))
    ),
    ("keda.sh", "v1alpha1", "ScaledObject"): fields(
        scaleTargetRef=fields(name=TEXT),
        minReplicaCount=NUMBER,
        maxReplicaCount=NUMBER,
        pollingInterval=NUMBER,
        cooldownPeriod=NUMBER,
        advanced=fields(
            horizontalPodAutoscalerConfig=fields(behavior=fields(scaleDown=_SCALE_DOWN))
        ),
        triggers=many(fields(type=TEXT, metricType=TEXT, metadata=TEXTS)),
    ),
    ("cert-manager.io", "v1", "Issuer"): fields(selfSigned=fields(), ca=fields(secretName=TEXT)),
    ("cert-manager.io", "v1", "Certificate"): fields(
        isCA=SWITCH,
        commonName=TEXT,
        secretName=TEXT,
        duration=TEXT,
        usages=many(one_of("digital signature", "server auth", "client auth")),
        privateKey=fields(
            algorithm=one_of("ECDSA"), size=NUMBER, rotationPolicy=one_of("Never", "Always")
        ),
        issuerRef=fields(name=TEXT),
    ),
}


def _definition(group, version, kind, spec):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": fields(spec=spec)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def all_of_them():
    found = [_definition(*names, spec) for names, spec in SPECS.items()]
    if folder := os.environ.get("DEVBUF_DEFINITIONS"):
        found += [yaml.safe_load(file.read_text()) for file in Path(folder).glob("*.yaml")]
    return {each["metadata"]["name"]: each for each in found}.values()
