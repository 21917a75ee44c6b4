"""One parser for each table format. `registry` lists them by suffix."""
