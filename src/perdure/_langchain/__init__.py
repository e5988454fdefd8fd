"""The only importer of langchain-core in the engine: messages, tools and callbacks."""
