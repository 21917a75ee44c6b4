"""Classifying on a Ray cluster, into Parquet files."""
