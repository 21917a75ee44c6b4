"""One importer for each export source. Each returns an `ExportedGraph`."""
