"""The bus as tools for a model."""
