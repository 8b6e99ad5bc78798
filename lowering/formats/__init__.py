"""Number formats: their descriptions and bit operations."""
