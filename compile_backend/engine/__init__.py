"""The one engine under `generate`, `generate_batch` and the server. docs/development.md follows a token through it."""
