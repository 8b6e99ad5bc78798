"""Number formats: their descriptions, bit operations and exact conversions."""
