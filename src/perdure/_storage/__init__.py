"""The log: how checkpoints and task records become rows, and where the rows are kept.

    live values --codec--> trees --delta, sharing--> bodies --blobs--> rows --> tables

docs/storage.md describes the stored format.
"""
