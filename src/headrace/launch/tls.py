"""TLS (HTTPS) options, for the server and the router."""

import ssl
from pathlib import Path
from typing import NamedTuple, Self

from headrace.config.options import option
from headrace.errors import StartupError


class Tls(NamedTuple):
    """The fields are named as in SGLang and uvicorn."""

    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # unless the key is in the certificate's file
    ssl_ca_certs: str | None = None
    ssl_keyfile_password: str | None = None

    @classmethod
    def of(cls, options: object) -> Self:
        """Validates the files now. uvicorn would fail with a traceback, or ask the terminal for a password."""
        tls = cls(*(getattr(options, name) for name in cls._fields))
        if any(tls):
            tls._check()
        return tls

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def _check(self) -> None:
        if not self.ssl_certfile:
            raise StartupError("The --ssl flags have no effect without --ssl-certfile.")
        for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
            if (path := getattr(self, name)) and not Path(path).is_file():
                raise StartupError(f"{option(name)} {path} is not a file.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, self.ssl_keyfile_password or "")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            raise StartupError(
                f"The certificate cannot be used ({error.strerror}). The files must be in PEM, the key must be the "
                "certificate's, and an encrypted key needs --ssl-keyfile-password."
            ) from None
