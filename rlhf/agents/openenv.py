"""An environment that plays on an OpenEnv server, over its WebSocket protocol."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import Any

import aiohttp

from rlhf.errors import InputError
from rlhf.samples import Prompt


class OpenEnv:
    def __init__(self, url: str, prompt: Prompt) -> None:
        self._url, self._options = url.rstrip("/"), prompt.columns.get("reset") or {}

    @classmethod
    def at(cls, url: str) -> Callable[[Prompt], "OpenEnv"]:
        if not url.startswith(("http://", "https://")):
            raise InputError(
                f"rollout.environment={url}: give the server's http:// or https:// URL"
            )
        return functools.partial(cls, url)

    async def reset(self) -> str:
        self._http = aiohttp.ClientSession(raise_for_status=True)
        try:
            async with self._http.get(f"{self._url}/schema") as reply:
                fields = (await reply.json())["action"].get("properties", {})
            self._socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=2**26)
        except aiohttp.ClientError as error:
            raise InputError(f"no OpenEnv server answers ({error}). Is it running?") from error
        self._answers: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._listener = asyncio.create_task(self._listen())
        self._fields = {name: field for name, field in fields.items() if name != "metadata"}
        return _text((await self._send("reset", self._options))["observation"])

    async def step(self, reply: str) -> tuple[str, float, bool]:
        """A reply that is no valid action is answered with the reason, and costs a turn."""
        result = await self._send("step", self._action(reply))
        if "observation" not in result:
            faults = (
                f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in result.get("errors", ())
            )
            return f"Error: {'; '.join(faults)}", 0.0, False
        return _text(result["observation"]), result.get("reward") or 0.0, bool(result.get("done"))

    async def close(self) -> None:
        """The server says goodbye once it has room for the next episode."""
        async with self._http:
            if hasattr(self, "_socket") and not self._socket.closed:
                await self._socket.send_json({"type": "close"})
                await self._listener

    async def _listen(self) -> None:
        """This also answers pings while the model replies, or the server would hang up."""
        try:
            async for message in self._socket:
                self._answers.put_nowait(message.json())
        finally:
            ending = {"code": "CLOSED", "message": "the connection has ended"}
            self._answers.put_nowait({"type": "error", "data": ending})

    def _action(self, reply: str) -> dict[str, Any]:
        """A JSON object with the action's fields; or, if it has only one, that field's value."""
        try:
            value = json.loads(reply)
        except (ValueError, RecursionError):
            value = reply
        if len(self._fields) != 1:
            return value if isinstance(value, dict) else {"not a JSON object": reply}
        ((name, field),) = self._fields.items()
        if isinstance(value, dict) and value.keys() == {name}:
            return value
        return {name: reply if field.get("type") == "string" else value}

    async def _send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        await self._socket.send_json({"type": kind, "data": data})
        answer = await self._answers.get()
        code = answer["data"].get("code") if answer["type"] == "error" else None
        if code == "CAPACITY_REACHED":
            raise InputError(
                "the server is full. Raise its max_concurrent_envs, "
                "or lower rollout.concurrent_episodes"
            )
        if code and (kind, code) != ("step", "VALIDATION_ERROR"):
            raise RuntimeError(f"the server answered {code}: {answer['data'].get('message')}")
        return answer["data"]


def _text(observation: dict[str, Any]) -> str:
    """Its only field, if that is a text; otherwise all of them as JSON."""
    shown = {k: v for k, v in observation.items() if k not in ("metadata", "reward", "done")}
    only = next(iter(shown.values())) if len(shown) == 1 else None
    return only if isinstance(only, str) else json.dumps(shown, ensure_ascii=False)
