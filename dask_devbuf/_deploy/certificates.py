"""Reloads renewed certificates. Dask reads them once, and would fail when they expire."""

from __future__ import annotations

import logging
import ssl
from pathlib import Path
from typing import Any

from tornado.ioloop import PeriodicCallback

logger = logging.getLogger(__name__)

POLL_SECONDS = 5


class CertificateWatch:
    """Polls a server's certificate files. Only new connections use a renewed certificate."""

    def __init__(self, server: Any, role: str) -> None:
        self._server = server
        settings = server.security.get_tls_config_for_role(role)
        self._authority, self._certificate, self._key = map(
            settings.get, ("ca_file", "cert", "key")
        )
        self._loaded = self._read()

    def start(self) -> None:
        if self._loaded:
            callback = PeriodicCallback(self._reload, POLL_SECONDS * 1000)
            self._server.periodic_callbacks["devbuf-certificates"] = callback
            callback.start()

    def _read(self) -> list[bytes] | None:
        """The files' contents; None without TLS, or if Dask was given certificates as text."""
        try:
            return [Path(name or "").read_bytes() for name in (self._authority, self._certificate)]
        except OSError:
            return None

    def _reload(self) -> None:
        if (found := self._read()) in (None, self._loaded):
            return
        try:
            # Try a spare context first: one that refuses the new key loses its old pair too.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), *self._contexts()):
                context.load_cert_chain(self._certificate, self._key)
                context.load_verify_locations(self._authority)
        except OSError as error:
            logger.warning("The renewed certificate cannot be loaded yet: %r", error)
        else:
            self._loaded = found
            logger.info("Loaded the renewed certificate from %s", self._certificate)

    def _contexts(self) -> list[ssl.SSLContext]:
        server = self._server
        # A task's own client belongs to its worker.
        callers = filter(None, (server, getattr(server, "_client", None)))
        found = [caller.connection_args.get("ssl_context") for caller in callers]
        found += [getattr(each, "server_args", {}).get("ssl_options") for each in server.listeners]
        return list(filter(None, found))
