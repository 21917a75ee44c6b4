"""`audit`: finding wrong labels, duplicates and bad images in a dataset."""
