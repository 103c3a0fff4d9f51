"""Open each file format as a `Table`, preserving ids as text."""
