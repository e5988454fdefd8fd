"""What turns a store's values into vectors."""

from langchain_core.embeddings import Embeddings

from perdure._storage.stores.items import AEmbeddingsFunc, EmbeddingsFunc
from perdure._storage.stores.paths import get_text_at_path, tokenize_path
from perdure._storage.stores.vectors import EmbeddingsLambda, ensure_embeddings

__all__ = [
    "AEmbeddingsFunc",
    "Embeddings",
    "EmbeddingsFunc",
    "EmbeddingsLambda",
    "ensure_embeddings",
    "get_text_at_path",
    "tokenize_path",
]

Embeddings.register(EmbeddingsLambda)
