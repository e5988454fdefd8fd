"""Which names look as if they hold a secret. Such config and context entries are not stored."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ANYWHERE = re.compile(
    r"apikey|accesskey|privatekey|signingkey|encryptionkey|secret(?!ar)|password|passwd|passphrase"
    r"|credential|authorization|connectionstring|connstr|(?:auth|access|refresh|api)token(?!s$)"
)
_WHOLE_WORDS = {"bearer", "cookie", "cookies", "dsn", "jwt", "pwd"}
# As the last word only: `token_limit` and `auth_mode` are ordinary settings.
_LAST_WORDS = {"auth", "creds", "pat", "token"}
# Most keys (`sort_key`, `cache_key`) and passes (`first_pass`) are no secrets. These are.
_OWNERS = {
    *("account", "admin", "app", "auth", "client", "consumer", "db", "deploy", "hmac", "license"),
    *("master", "service", "session", "smtp", "ssh", "ssl", "subscription", "tls", "webhook"),
    *("anthropic", "aws", "azure", "claude", "cohere", "deepseek", "gcp", "gemini", "github"),
    *("google", "groq", "hf", "langsmith", "llm", "mistral", "openai", "openrouter", "pinecone"),
    *("redis", "serpapi", "slack", "stripe", "supabase", "tavily", "twilio", "xai"),
}
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:[^\s/@]+@")


@lru_cache(maxsize=1024)
def looks_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:
        return False
    return (
        _ANYWHERE.search("".join(words)) is not None
        or not _WHOLE_WORDS.isdisjoint(words)
        or words[-1] in _LAST_WORDS
        or (words[-1] in ("key", "keys", "pass") and _is_owned(words))
    )


def _is_owned(words: list[str]) -> bool:
    # OpenAI and GitHub each split into two words.
    return not _OWNERS.isdisjoint([*words, "".join(words[:-1])])


def holds_password(value: object) -> bool:
    """Whether `value` is text with a URL that has a password in it, whatever it is called."""
    return isinstance(value, str) and "@" in value and _URL_PASSWORD.search(value) is not None
