"""The HTTP server and the console."""
