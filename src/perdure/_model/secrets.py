"""Which names and texts look like a secret. Such config and context entries are not stored."""

import re
from functools import lru_cache
from typing import Any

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

_SHORTEST_KEY = 20
# These are compiled on first use. Each branch begins with a fixed character, which keeps it quick.
_CREDENTIAL = (
    r"://[^\s/:]{0,256}:(?!\d*/)[^\s@]{1,256}@|://[\w-]{20,256}@"  # in an address
    r"|:[^\s:@]{1,256}@(?:tcp|unix)\(|:oracle:\w+:\w+/\S"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY|B(?:earer|asic) (?=[A-Za-z]{0,64}[\d=._-]\S)\S{16}"
    r"|AIza[\w-]{35}|J(?<=\beyJ)[\w-]{8,999}\.eyJ"
    r"|-(?:(?<=\bsk-)(?:ant-|proj-|[A-Za-z\d]{16})|(?<=\bglpat-)|(?<=\bxox[abp]-))[\w-]{16}"
    r"|_(?:(?<=\b[sr]k_)(?:live|test)_|(?<=\bgh[opsu]_)|(?<=\bgithub_)pat_|(?<=\blsv2_)"
    r"|(?<=\bwhsec_)|(?:(?<=\bhf_)|(?<=\bgsk_))[A-Za-z\d]{16})\w{16}"
)
# What follows a name that is given a value: in a query or a connection string, JSON or a header.
_VALUE = r"=(?=[ \t]{0,9}[^\s&;=])|:(?<=[\"']:)(?= ?[\"'][^\"'])|:(?= \S{1,999}(?: \S+)?\r?(?m:$))"
_NAME_BACKWARDS = r"[ \t\"']*([\w.-]+)(.?)"
_LONGEST_NAME = 64
# Too ordinary as the names of settings, but not as those of the parameters of an address.
_PARAMETERS = ("key", "pass", "pw", "sig", "signature")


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
    """Whether `value` is text with a password, a token or a key in it, whatever it is called."""
    text = value.decode() if isinstance(value, bytes) and value.isascii() else value
    if not isinstance(text, str):
        return False
    if "%" in text:  # an address may hold another, encoded
        from urllib.parse import unquote

        return _has_secret(text) or _has_secret(unquote(text))
    return _has_secret(text)


def _has_secret(text: str) -> bool:
    if "=" not in text and ":" not in text:
        return len(text) >= _SHORTEST_KEY and re.search(_CREDENTIAL, text) is not None
    return bool(re.search(_CREDENTIAL, text)) or any(
        _ends_in_secret_name(text[max(value.start() - _LONGEST_NAME, 0) : value.start()])
        for value in re.finditer(_VALUE, text)
    )


def _ends_in_secret_name(text: str) -> bool:
    if (found := re.match(_NAME_BACKWARDS, text[::-1])) is None:
        return False
    name, is_parameter = found[1][::-1], found[2] in ("?", "&", ";")
    return looks_secret(name) or (is_parameter and name.rpartition("-")[2].lower() in _PARAMETERS)


def without_secrets(data: Any) -> Any:
    """JSON data, less the entries and items that look secret."""
    if isinstance(data, dict):
        return {k: without_secrets(v) for k, v in data.items() if not _is_secret([k, v])}
    if isinstance(data, list):
        return [without_secrets(item) for item in data if not _is_secret(item)]
    return data


def holds_secrets(data: Any) -> bool:
    """Whether `without_secrets` would drop anything but a flag or an empty value."""
    match data:
        case [str(name), value] if value and value is not True and looks_secret(name):
            return True
        case dict():
            return any(holds_secrets([key, value]) for key, value in data.items())
        case list():
            return any(map(holds_secrets, data))
    return holds_password(data)


def _is_secret(item: Any) -> bool:
    """A URL with a password, or a name and its value: an entry, or a pair such as a header."""
    match item:
        case [str(name), value]:
            return looks_secret(name) or holds_password(value)
    return holds_password(item)
