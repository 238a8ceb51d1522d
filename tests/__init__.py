"""The tests, in directories that mirror the source."""
