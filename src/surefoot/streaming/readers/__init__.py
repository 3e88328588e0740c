"""Readers of traces and videos. A file's format is detected from its content."""
