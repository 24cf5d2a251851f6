"""``dask devbuf doctor``: runs the checks and prints what they find."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

import click

from dask_devbuf._cli.connection import quiet
from dask_devbuf._cli.doctor_cluster import check_cluster
from dask_devbuf._cli.doctor_machine import check_machine
from dask_devbuf._cli.finding import Finding
from dask_devbuf._monitor.words import printable

COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
TITLES = {"machine": "This machine", "cluster": "Cluster"}


def run(address: str | None, *, as_json: bool) -> bool:
    """Print the findings. Return True unless one of them is an error."""
    sections = {"machine": check_machine()}
    if address is not None:
        sections = {"machine": _as_client(sections["machine"]), "cluster": check_cluster(address)}
    with quiet():
        found = {
            name: list(findings if as_json else _shown(TITLES[name], findings))
            for name, findings in sections.items()
        }
    levels = [finding.level for findings in found.values() for finding in findings]
    healthy = "error" not in levels
    if as_json:
        lists = {name: list(map(asdict, findings)) for name, findings in found.items()}
        click.echo(json.dumps({"ok": healthy, **lists}, indent=2))
    else:
        counts = [(levels.count(level), level) for level in ("error", "warning")]
        tally = ", ".join(f"{n} {level}{'s' * (n != 1)}" for n, level in counts if n)
        click.echo(f"{'Ready' if healthy else 'Not ready'}: {tally or 'no problems'}.")
    return healthy


def _as_client(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Turn errors into warnings, except in the config: a client's own GPU computes nothing."""
    for finding in findings:
        harmless = finding.level == "error" and finding.check != "config"
        yield replace(finding, level="warning") if harmless else finding


def _shown(title: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    click.secho(title, bold=True)
    for finding in findings:
        level = click.style(f"{finding.level:<9}", fg=COLOURS[finding.level])
        click.echo(f"  {level}{finding.check:<11}{printable(finding.detail)}")
        if finding.fix:
            click.echo(f"  {'':<20}fix: {printable(finding.fix)}")
        yield finding
    click.echo()
