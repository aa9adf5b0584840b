"""Readers of the files that users bring, and the writer."""
