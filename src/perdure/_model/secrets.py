"""Which names look as if they hold a secret. Such config and context entries are not stored."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ANYWHERE = re.compile(
    r"apikey|accesskey|privatekey|signingkey|encryptionkey|secret(?!ar)|password|passwd|passphrase"
    r"|credential|authorization|connectionstring|(?:auth|access|refresh|api)token(?!s)"
)
_WHOLE_WORDS = {"bearer", "cookie", "cookies", "dsn", "jwt", "pwd"}
# As the last word only: `token_limit` and `auth_mode` are ordinary settings.
_LAST_WORDS = {"auth", "token"}
_KEY_OWNERS = {"anthropic", "auth", "aws", "azure", "license", "master", "openai", "ssh", "stripe"}


@lru_cache(maxsize=1024)
def looks_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:
        return False
    return (
        _ANYWHERE.search("".join(words)) is not None
        or not _WHOLE_WORDS.isdisjoint(words)
        or words[-1] in _LAST_WORDS
        or (words[-1] == "key" and not _KEY_OWNERS.isdisjoint(words))
    )
