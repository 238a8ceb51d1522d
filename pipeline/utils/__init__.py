"""Errors, configuration, logging, files and threads. Nothing here depends on the store format."""
