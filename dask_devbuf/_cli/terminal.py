"""Prints the commands' labelled lines, errors and progress bars."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import click

from dask_devbuf._monitor.words import printable

T = TypeVar("T")

LABEL_WIDTH = 13
BAR_WIDTH = 20


def say(label: str, text: str) -> None:
    click.echo(f"{label:<{LABEL_WIDTH}}{printable(text)}")


def cause(error: BaseException) -> str:
    """Describe *error* in one line."""
    return " ".join(str(error).split()) or type(error).__name__


def failure(message: str) -> click.ClickException:
    """Make an error that click prints as one line, before it exits with status 1."""
    return click.ClickException(printable(message))


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn any error into one line that starts with *doing*."""
    try:
        yield
    except click.ClickException:
        raise
    except Exception as error:
        raise failure(f"{doing}: {cause(error)}") from error


def progress(label: str, items: Sequence[T], unit: str = "chunks") -> Generator[T]:
    """Yield *items* and draw a progress bar. If stdout is no terminal, draw only its last state."""
    start, live, done, total = time.perf_counter(), sys.stdout.isatty(), 0, len(items)

    def draw() -> None:
        bar = "#" * (BAR_WIDTH * done // total)
        state = f"[{bar:<{BAR_WIDTH}}] {done}/{total} {unit}, {time.perf_counter() - start:.1f} s"
        click.echo("\r" * live + f"{label:<{LABEL_WIDTH}}{state}", nl=False)

    try:
        if live:
            draw()
        for item in items:
            yield item
            done += 1
            if live:
                draw()
    finally:
        draw()
        click.echo()
