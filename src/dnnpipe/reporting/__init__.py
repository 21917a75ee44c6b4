"""Rendering results as tables, plots and HTML. It computes no metric."""
