"""What all features share: the store, the codec, carried context and encryption."""
