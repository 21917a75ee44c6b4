"""A pandas DataFrame or a torch Dataset, as a label table that every stage can read."""
