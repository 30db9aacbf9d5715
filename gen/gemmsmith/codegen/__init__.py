"""From a config to a source, and from sources to libraries."""
