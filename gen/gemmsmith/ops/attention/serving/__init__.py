"""torch's own attention, under `record` and `use`."""
