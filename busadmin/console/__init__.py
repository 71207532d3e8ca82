"""The HTML console: a module for each resource."""
