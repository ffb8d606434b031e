"""Arrays that describe where their values are, and read any region of them on request."""
