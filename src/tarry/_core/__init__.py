"""What all features stand on: the store, the codec, carried context and encryption."""
