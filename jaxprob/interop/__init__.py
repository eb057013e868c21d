"""Files, and other libraries."""
