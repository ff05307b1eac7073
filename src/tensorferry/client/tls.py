"""A client's TLS settings, for gRPC and for the direct protocol."""

from __future__ import annotations

import functools
import os
import ssl
from pathlib import Path
from typing import Union

import grpc

from tensorferry.errors import Error

Credentials = Union[grpc.ChannelCredentials, str, os.PathLike[str], bool, None]

_PARTIAL_CHAIN = 0x80000  # as gRPC does, trust a listed certificate even if it is no root


class Tls:
    """The arguments are the client's."""

    def __init__(
        self, credentials: Credentials, certificate: str | os.PathLike[str] | None = None
    ) -> None:
        self._credentials = credentials
        self.is_on = bool(credentials)
        self.is_only_for_grpc = isinstance(credentials, grpc.ChannelCredentials)
        if certificate is not None and (self.is_only_for_grpc or not self.is_on):
            raise ValueError("certificate= needs credentials= to be a file or True")
        is_file = isinstance(credentials, (str, os.PathLike))
        self._trusted = _pem_in(Path(credentials)) if is_file else None  # type: ignore[arg-type]
        self._own = None if certificate is None else Path(certificate).expanduser().absolute()
        if self._own or self._trusted:
            self.context  # noqa: B018  # a bad file is an error now, and not a failed connection

    def for_grpc(self) -> grpc.ChannelCredentials | None:
        if isinstance(self._credentials, grpc.ChannelCredentials):
            return self._credentials
        own = _pem_in(self._own) if self._own else None
        return grpc.ssl_channel_credentials(self._trusted, own, own) if self.is_on else None

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= _PARTIAL_CHAIN
        context.set_alpn_protocols(["http/1.1"])
        if self._trusted:
            try:
                context.load_verify_locations(cadata=self._trusted.decode("ascii", "ignore"))
            except ssl.SSLError as error:
                raise Error(
                    f"expected {self._credentials} to hold PEM certificates: {error}"
                ) from None
        else:
            context.load_default_certs()
        if self._own:
            try:
                context.load_cert_chain(self._own, password="")
            except OSError as error:
                raise Error(
                    f"expected {self._own} to hold a PEM certificate and its private key, without "
                    f"a password: {error.strerror}"
                ) from None
        return context


def _pem_in(path: Path) -> bytes:
    try:
        text = path.expanduser().read_bytes()
    except OSError as error:
        raise Error(f"cannot read the certificates in {path}: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in text:
        raise Error(f"expected {path} to hold PEM certificates (-----BEGIN CERTIFICATE-----)")
    return text
