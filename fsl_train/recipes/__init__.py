"""Recipes: their schema, files, overrides and scaling."""
