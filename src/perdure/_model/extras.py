"""How to install what an optional feature needs."""

from __future__ import annotations

# As in pyproject.toml.
EXTRAS = {
    "postgres": "psycopg[binary,pool]>=3.2",
    "openai": "langchain-openai>=1.8.8",
    "anthropic": "langchain-anthropic>=1.9",
    "mcp": "mcp>=2.4",
    "a2a": "a2a-sdk[http-server]>=1.4",
    "encryption": "cryptography>=42",
    "otel": "opentelemetry-exporter-otlp-proto-http>=1.30 opentelemetry-sdk>=1.30",
    "temporal": "psycopg[binary,pool]>=3.2 temporalio>=1.18",
    "server": "cronsim>=2.7 cryptography>=42 fastapi>=0.135 httptools>=0.8 httpx>=0.27 "
    "httpx2>=2.18 langgraph-sdk>=0.4 prometheus-client>=0.20 tzdata uvicorn>=0.30 watchfiles>=1.0",
}


def install_command(extra: str) -> str:
    """It names the packages themselves: on an index, Perdure's name may be a stranger's."""
    return "pip install " + " ".join(f'"{package}"' for package in EXTRAS[extra].split())
