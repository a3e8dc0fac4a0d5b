"""The requests that lit-ft sends to a vLLM server, with their time-outs and retries."""

import asyncio
import json
import os
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp

from lit_ft.common import event_loop
from lit_ft.common.errors import UsageError, first_line

T = TypeVar("T")
Body = Mapping[str, Any]
"""The JSON of a request."""

WITHOUT_SERVER = "Or set GRPO.server=null, and lit-ft samples by itself."

_PAUSES_BEFORE_RETRIES = (1.0, 4.0, 16.0)  # in seconds
_TIMEOUT_SECONDS = 120.0
_TIMEOUT_SECONDS_PER_TOKEN = 0.5  # added for a completion, which may also wait in the server's queue
_MAX_TIMEOUTS = 2  # of one request
_MAX_QUOTED_CHARACTERS = 300

_ADVICE_BY_PHRASE = {
    "max_lora_rank": "Raise the server's --max-lora-rank.",
    "No adapter found": "The server must see the run's folder under the same path.",
    "maximum context length": "Raise the server's --max-model-len, or set data.max_length to it.",
}
"""What to tell the user when the server's error message contains a phrase."""


class ServerError(UsageError):
    """The server can't be reached, or has refused or failed a request."""


class ServedModel(NamedTuple):
    """A base model or an adapter, as the server lists it."""

    name: str
    path: str
    """The folder or Hub id that the server has loaded it from."""
    context_length: int | None


class Choice(NamedTuple):
    """What the server has sampled for one prompt."""

    token_ids: list[int]
    """The new tokens, with the stop token if one ended them."""
    log_probs: list[float]
    finish_reason: str


def check_url(option: str, url: object) -> None:
    """Refuse a value that is not a server's URL, or that has a password, which the run's config would store."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or parts.query or parts.fragment or "@" in parts.netloc:
        raise UsageError(f"{option} must be a URL such as http://localhost:8000. A key goes in VLLM_API_KEY.")


class VllmClient:
    """Sends requests to one server, with the key in the environment variable `VLLM_API_KEY` if that is set.

    A request that fails for a reason that may pass is sent again a few times, and then raises a `ServerError`.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")

    def error(self, problem: str) -> ServerError:
        """Return an error whose message names the server, and goes on with the words in `problem`."""
        return ServerError(f"The server {self.url} {problem} {WITHOUT_SERVER}")

    def models(self, retries: bool = True) -> list[ServedModel]:
        """Return the base model, and then the adapters that are loaded."""
        reply = _wait_for(self._send("models", None, retries=retries))
        try:
            base, *adapters = json.loads(reply)["data"]
            return [ServedModel(card["id"], card["root"], card["max_model_len"]) for card in (base, *adapters)]
        except (ValueError, LookupError, TypeError):
            raise self.error("doesn't list its models as vLLM does.") from None

    def load_adapter(self, folder: Path, has_fused_experts: bool) -> None:
        """Have the server load the adapter in a folder, under that folder's name."""
        body = {"lora_name": folder.name, "lora_path": str(folder), "is_3d_lora_weight": has_fused_experts}
        # The name is new, so it can only have been loaded by an attempt whose answer was lost.
        _wait_for(self._send("load_lora_adapter", body, harmless_error="has already been loaded"))

    def unload_adapter(self, name: str) -> None:
        """Have the server forget an adapter, without retries."""
        _wait_for(self._send("unload_lora_adapter", {"lora_name": name}, retries=False))

    def complete(self, bodies: Iterable[Body], max_in_flight: int) -> list[Choice]:
        """Send requests for completions side by side, and return their results in order. One failure ends them all."""
        return _wait_for(self._complete_all(list(bodies), max_in_flight))

    async def _complete_all(self, bodies: Sequence[Body], max_in_flight: int) -> list[Choice]:
        slots = asyncio.Semaphore(max_in_flight)
        tasks = [asyncio.create_task(self._complete(body, slots)) for body in bodies]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()  # the server drops a request whose connection closes

    async def _complete(self, body: Body, slots: asyncio.Semaphore) -> Choice:
        async with slots:
            extra_seconds = _TIMEOUT_SECONDS_PER_TOKEN * body["max_tokens"]
            reply = await self._send("completions", {**body, "logprobs": 0, "return_token_ids": True}, extra_seconds)
        try:
            [choice] = json.loads(reply)["choices"]
            token_ids = [int(token) for token in choice["token_ids"]]
            log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
            if token_ids and len(log_probs) == len(token_ids):
                return Choice(token_ids, log_probs, choice["finish_reason"])
        except (ValueError, LookupError, TypeError):
            pass
        raise self.error("didn't return a completion's token ids and their log-probabilities. It needs a recent vLLM.")

    async def _send(
        self,
        route: str,
        body: Body | None,
        extra_seconds: float = 0.0,
        retries: bool = True,
        harmless_error: str | None = None,
    ) -> str:
        """Send a request to `/v1/<route>` until it succeeds, and return the text of the reply.

        Args:
            route: The end of the URL.
            body: The JSON to post, or None for a GET.
            extra_seconds: How much longer than usual the reply may take.
            retries: Whether a failed request is sent again.
            harmless_error: A phrase of an error message that counts as a success.
        """
        seconds = _TIMEOUT_SECONDS + extra_seconds
        timeouts = 0
        for pause in (0, *_PAUSES_BEFORE_RETRIES) if retries else (0,):
            await asyncio.sleep(pause)
            try:
                status, reply = await self._send_once(route, body, seconds)
            except TimeoutError:
                problem = f"didn't answer /v1/{route} in {seconds:,.0f} s. If it is overloaded, sample less in a step."
                timeouts += 1
                if timeouts == _MAX_TIMEOUTS:
                    break
                continue
            except (aiohttp.ClientError, OSError) as error:
                problem = f"can't be reached: {first_line(error)}. Check that `vllm serve` is running there."
                continue

            if status == HTTPStatus.OK or (harmless_error is not None and harmless_error in reply):
                return reply
            problem, may_pass = _explain(route, status, reply)
            if not may_pass:
                break
        raise self.error(problem)

    async def _send_once(self, route: str, body: Body | None, seconds: float) -> tuple[int, str]:
        """Return a reply's status and text. Each request has its own connection, so none can have gone stale."""
        key = os.environ.get("VLLM_API_KEY", "").strip()
        async with aiohttp.request(
            "GET" if body is None else "POST",
            f"{self.url}/v1/{route}",
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=seconds),
            allow_redirects=False,
        ) as response:
            return response.status, await response.text(errors="replace")


def _explain(route: str, status: int, reply: str) -> tuple[str, bool]:
    """Return words for a server's error with the way out, and whether the same request may succeed later."""
    if status == HTTPStatus.UNAUTHORIZED:
        return "wants its API key. Put that in the environment variable VLLM_API_KEY.", False
    try:
        message = str(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):  # the reply of the web framework or of a proxy
        if status == HTTPStatus.NOT_FOUND and route == "load_lora_adapter":
            return "can't load adapters. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora.", False
        message = reply

    quoted = " ".join(message.split())[:_MAX_QUOTED_CHARACTERS].rstrip(".")
    problem = f"answered /v1/{route} with the error {status}: {quoted}."
    for phrase, advice in _ADVICE_BY_PHRASE.items():
        if phrase in message:
            return f"{problem} {advice}", False
    return problem, status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _wait_for(awaitable: Awaitable[T]) -> T:
    """Return an awaitable's result, and cancel it if the wait is interrupted."""
    future = event_loop.start(awaitable)
    try:
        return future.result()
    finally:
        future.cancel()
