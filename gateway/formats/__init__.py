"""Bytes in, facts out, and back. A format holds no socket, no SQL and no clinical rule."""
