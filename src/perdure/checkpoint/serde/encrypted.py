"""Encryption at rest."""

from perdure._storage.interop.encrypted import EncryptedSerializer

__all__ = ["EncryptedSerializer"]
