"""Images and datasets: the one decode and resize that every stage calls."""
