"""A certificate for a server on this machine, in the form that TorchServe reads."""

from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization


def tls_settings(folder: Path, *names: str) -> dict[str, object]:
    """`serve`'s settings. The authority to trust is written to ca.pem in the folder."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.issue_cert(*names, key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = serialization.Encoding.PEM
    pkcs8 = serialization.PrivateFormat.PKCS8
    (folder / "server.key").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    files = {"certificate_file": folder / "server.pem", "private_key_file": folder / "server.key"}
    return {"enable_grpc_ssl": True, **files}
