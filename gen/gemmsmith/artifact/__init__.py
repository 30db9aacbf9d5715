"""The tuned folder: what it records, and how it is written, replaced and loaded."""
