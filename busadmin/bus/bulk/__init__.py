"""Bulk actions on messages: their previews, their steps and their records."""
