"""report.json as a table, a page and CI files."""
