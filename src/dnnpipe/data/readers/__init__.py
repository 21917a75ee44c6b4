"""One reader for each dataset format. `factory` lists them, and selects one for a path."""
