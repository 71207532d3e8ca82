"""The process: settings, URLs, ASGI handlers, the command, gunicorn and the private database."""
