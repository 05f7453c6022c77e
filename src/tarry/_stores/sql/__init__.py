"""SQL stores: the logic that they share, and a dialect for each server."""
