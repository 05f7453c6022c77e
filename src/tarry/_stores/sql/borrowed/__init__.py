"""Running the store's statements on a connection that belongs to the caller."""
