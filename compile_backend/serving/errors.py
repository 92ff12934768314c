"""An error that a client is told of. Each protocol gives it its own shape."""


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.error = {"message": message, "type": kind, "param": param, "code": code}  # as OpenAI has it
