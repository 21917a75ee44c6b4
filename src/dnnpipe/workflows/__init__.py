"""Jobs that span the stages."""
