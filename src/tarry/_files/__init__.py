"""Files that outlive a request without passing through the payload of a job."""
