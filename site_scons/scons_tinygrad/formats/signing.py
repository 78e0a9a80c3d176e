"""Ed25519 signatures, with keys in PEM files. `cryptography` is imported only when a key is configured."""

from pathlib import Path
from typing import Any

from ..errors import Error

MAX_KEY_BYTES = 1 << 16


def _load(path: Path, *, private: bool) -> Any:
    try:
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise Error(f"{path}: signatures need the cryptography package. Run `pip install cryptography`.") from None
    try:
        with path.open("rb") as file:
            text = file.read(MAX_KEY_BYTES)
        key = serialization.load_pem_private_key(text, None) if private else serialization.load_pem_public_key(text)
    except OSError as error:
        raise Error(f"{path}: cannot read the key ({error.strerror}). Check the path.") from None
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        wanted, command = (
            ("unencrypted Ed25519 private", "openssl genpkey -algorithm ed25519")
            if private
            else ("Ed25519 public", "openssl pkey -pubout -in PRIVATE_KEY")
        )
        raise Error(f"{path}: this is not an {wanted} key in PEM form. Make one with `{command}`.")
    return key


def sign(private_key: Path, message: bytes) -> bytes:
    return _load(private_key, private=True).sign(message)


def is_signed(public_key: Path, message: bytes, signature: bytes) -> bool:
    key = _load(public_key, private=False)
    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(signature, message)
    except InvalidSignature:
        return False
    return True
