"""What users read: the console table, the report page, and the check of a folder against its record."""
