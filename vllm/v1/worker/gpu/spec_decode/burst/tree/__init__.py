"""Token trees, from their positions in a batch to the commit of a path."""
