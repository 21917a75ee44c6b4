"""The fastest model that is about as accurate as a run."""
