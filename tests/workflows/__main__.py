"""Runs the table of calls on the simulated backend, and writes its page of the docs."""

from tests.clusters import cluster_client
from tests.workflows import page
from tests.workflows.table import CALLS, check

if __name__ == "__main__":
    with cluster_client("simulated") as client:
        page.write({call: check(call, client) for call in CALLS})
