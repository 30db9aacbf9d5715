"""torch's own products, under `record` and `use`."""
