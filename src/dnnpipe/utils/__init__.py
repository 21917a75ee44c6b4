"""File, lock, cache and URL helpers that every stage shares."""
