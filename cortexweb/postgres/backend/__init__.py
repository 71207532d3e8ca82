"""The Django database backend."""
