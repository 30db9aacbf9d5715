"""Finds out whether a product's kernel is right."""
