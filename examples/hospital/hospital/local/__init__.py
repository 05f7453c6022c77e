"""Running the whole example on one machine. Nothing here belongs in your own application."""
