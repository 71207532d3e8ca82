"""The private PostgreSQL, for when no database is configured."""
