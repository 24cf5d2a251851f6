"""One table for a check that was run as several commands, each with a folder of its own."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from benchmarks.gpu_check import table
from benchmarks.gpu_check.__main__ import PARTS

#: Runs that differ in one of these do not belong in one table.
SAME = ("commit", "device", "rehearsal")


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def main(files: tuple[Path, ...]) -> None:
    """Print the table of several gpu-check.json FILES. Of two runs of a part, the later counts.

    Fails if a part has failed, or is in none of the files.
    """
    records = [json.loads(file.read_text()) for file in files]
    first = records[0]
    for file, record in zip(files, records, strict=True):
        for key in SAME:
            if record[key] != first[key]:
                raise click.ClickException(
                    f"{file} has the {key} {record[key]!r}, but {files[0]} has {first[key]!r}"
                )
    found = {name: part for record in records for name, part in record["parts"].items()}
    parts = {name: found[name] for name in PARTS if name in found}
    print(table.summary(first | {"parts": parts}))
    if missing := [name for name in PARTS if name not in parts]:
        print(f"\nIn none of the files: {', '.join(missing)}")
    sys.exit(1 if missing or any(map(table.has_failed, parts.values())) else 0)


if __name__ == "__main__":
    main()
