"""Counts of messages, their history for the charts, and the caps on queues."""
