"""The store format: its schema, readers and writer."""

from pipeline.store.store import Store

__all__ = ["Store"]
