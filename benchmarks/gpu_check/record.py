"""The two files that a check leaves. Both are whole at every moment, so a kill loses nothing."""

from __future__ import annotations

import io
import json
import tarfile
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = "gpu-check.json"
LOGS = "gpu-check-logs.tar.gz"
#: The archive is written this often, so that it has the log of a job that hangs.
ARCHIVE_SECONDS = 5.0


class Record:
    """A later run of the same commit on the same device replaces only the parts that it runs."""

    #: The results of the part that is running.
    part: dict[str, Any]

    def __init__(self, folder: Path, commit: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.data: dict[str, Any] = {"commit": commit, "parts": {}}
        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory(prefix="gpu-check-")
        self._logs = Path(self._scratch.name)
        self._part_name = "device"
        self._closing = threading.Event()
        self._archiver = threading.Thread(target=self._keep_archiving)

    def __enter__(self) -> Record:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing.set()
        if self._archiver.is_alive():
            self._archiver.join()
        self._scratch.cleanup()

    def begin(self, device: dict[str, Any]) -> None:
        """Nothing in the folder changes before this."""
        self.data |= device
        results, logs = self._folder / RESULTS, self._folder / LOGS
        if results.exists():
            earlier = json.loads(results.read_text())
            if all(earlier.get(key) == self.data[key] for key in ("commit", "device")):
                self.data["parts"] = earlier.get("parts", {})
                if logs.exists():
                    with tarfile.open(logs) as archive:
                        archive.extractall(self._logs, filter="data")
        self.save()
        self._archiver.start()

    def start_part(self, name: str, settings: dict[str, Any]) -> None:
        self._part_name = name
        self.part = self.data["parts"][name] = {"settings": settings, "seconds": None}
        self.save()

    def end_part(self, seconds: float) -> None:
        self.part["seconds"] = seconds
        self.save()

    def log(self, name: str) -> Path:
        """Where a job of this part writes."""
        (folder := self._logs / self._part_name).mkdir(exist_ok=True)
        return folder / name

    def save(self) -> None:
        self._replace(RESULTS, lambda path: path.write_text(json.dumps(self.data, indent=1)))

    def _keep_archiving(self) -> None:
        self._replace(LOGS, self._archive)
        while not self._closing.is_set():
            self._closing.wait(ARCHIVE_SECONDS)
            self._replace(LOGS, self._archive)

    def _archive(self, path: Path) -> None:
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for log in sorted(self._logs.glob("*/*")):
                # Read first, because the file may grow or be emptied meanwhile.
                text = log.read_bytes()
                entry = tarfile.TarInfo(str(log.relative_to(self._logs)))
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text))

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        write(draft := self._folder / f"{name}.part")
        draft.replace(self._folder / name)
