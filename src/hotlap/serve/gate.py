"""Who gets in: the key, the size of a body, and the length of the queue."""

import contextlib
import secrets
from collections.abc import Iterator

from starlette.requests import ClientDisconnect, Request

from hotlap.serve.protocol import ApiError

CLIENT_LEFT = 499  # as nginx logs it


class Gate:
    def __init__(self, api_key: str | None, max_body_bytes: int, max_requests: int) -> None:
        self.api_key = api_key
        self.max_body_bytes = max_body_bytes
        self.max_requests = max_requests
        self.num_seated = 0

    async def check_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.strip().encode(), self.api_key.encode()):
            message = "the API key is wrong or missing: send the server's key as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    async def read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._check_size(len(body))
        except ClientDisconnect:
            raise client_left() from None
        return bytes(body)

    @contextlib.contextmanager
    def seats(self, count: int) -> Iterator[None]:
        """A request takes one for each of its choices, until its answer has been sent."""
        if count > self.max_requests:
            message = f"it asks for {count} choices, and the limit is {self.max_requests}: split it, or lower n"
            raise ApiError(400, message, "n")
        if self.num_seated + count > self.max_requests:
            message = f"the queue is full, at {self.max_requests} requests: try again, or raise --max_requests"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.num_seated += count
        try:
            yield
        finally:
            self.num_seated -= count

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = (
                f"the body is over the limit of {self.max_body_bytes} bytes: shorten it, or raise --max_body_bytes"
            )
            raise ApiError(413, message, code="request_too_large")


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "the client has left")
