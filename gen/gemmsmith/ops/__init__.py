"""The operators, one folder each. docs/architecture.md says how to add one."""
