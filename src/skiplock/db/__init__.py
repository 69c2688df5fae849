"""Database access, through our own connections or through the caller's."""
