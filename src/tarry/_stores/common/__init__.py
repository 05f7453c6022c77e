"""What the stores on servers have in common: URLs, a connection pool and notifications."""
