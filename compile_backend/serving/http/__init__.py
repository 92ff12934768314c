"""The ASGI application, its guards and its connections."""
