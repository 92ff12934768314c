"""A server for OpenAI's and Anthropic's APIs. It needs the `serve` extra."""
