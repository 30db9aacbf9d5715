"""Reads lists of products from CSV files."""
