"""From an internal request to sequences, and from their tokens to the parts of a response."""
