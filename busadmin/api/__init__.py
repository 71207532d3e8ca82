"""The JSON API: a module for each resource. cortexweb.server.api_handler is its handler."""
