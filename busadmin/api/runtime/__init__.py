"""What the API runs on: connection pools, group commit, waiting reads and the token cache."""
