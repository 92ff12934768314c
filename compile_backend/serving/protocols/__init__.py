"""Each API's requests and responses, as translations to and from the internal ones."""
