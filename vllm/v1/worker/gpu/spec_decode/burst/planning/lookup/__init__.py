"""The context lookup, which continues an earlier match in a request's own text."""
