"""What the stores on database servers share: URLs, a pool, deadlines and retries."""
