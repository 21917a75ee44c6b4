"""The run directory: its file names, schema and write order. Never imports torch."""
