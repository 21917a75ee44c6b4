"""What a model is: its spec (no torch), and the networks (torch)."""
