"""The episode with tools: plain Python functions, offered through the model's chat template."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from transformers.utils import chat_template_utils

from rlhf.config.schema import RolloutConfig
from rlhf.errors import InputError
from rlhf.plugins import load_function
from rlhf.rollout.episodes import Generate
from rlhf.samples import Prompt, Trajectory

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BARE_CALL = re.compile(r'\s*(\{\s*"(?:name|type)".*\})\s*', re.DOTALL)
_MARK = "RLHF-PLACEHOLDER"


class ToolEpisode:
    """A call that is malformed, fails or times out is an answer too: the model reads the error."""

    def __init__(self, config: RolloutConfig) -> None:
        self.config = config
        functions = [load_function(spec, "rollout.tools") for spec in config.tools]
        self.functions = {function.__name__: function for function in functions}
        self.schemas = [_schema(f, spec) for f, spec in zip(functions, config.tools, strict=True)]

    async def __call__(self, prompt: Prompt, generate: Generate) -> Trajectory:
        trajectory, tokenizer = Trajectory(prompt.ids), generate.tokenizer
        for turn in range(1, self.config.max_turns + 1):
            reply = await generate(trajectory.context)
            trajectory.add_reply(reply)
            if reply.finish_reason != "stop" or turn == self.config.max_turns:
                break
            # The last token may close a call, with `rollout.stop`, or follow a bare one.
            whole, before_end = tokenizer.decode(reply.ids), tokenizer.decode(reply.ids[:-1])
            if not (calls := find_calls(whole) or find_calls(before_end)):
                break
            results = await asyncio.gather(*map(self.run, calls))
            ids = observation(tokenizer, results, reply.ids[-1])
            trajectory.add_observation(ids[: generate.max_length - len(trajectory.context)])
        return trajectory

    async def run(self, text: str) -> str:
        try:
            call = json.loads(text)
            if call["name"] not in self.functions:
                return f"Error: the tools are {', '.join(self.functions)}"
            arguments = call.get("arguments", call.get("parameters", {}))
            work = _start(self.functions[call["name"]], arguments)
            return str(await asyncio.wait_for(work, self.config.tool_timeout_s))
        except TimeoutError:
            return f"Error: no result within {self.config.tool_timeout_s:g} seconds"
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"


def find_calls(text: str) -> list[str]:
    """JSON inside <tool_call> tags (Qwen, Hermes), or a reply that is one JSON call (Llama)."""
    bare = _BARE_CALL.fullmatch(text.removeprefix("<|python_tag|>"))
    return _CALL.findall(text) or ([bare[1]] if bare else [])


def observation(tokenizer: Any, results: list[str], last_token: int) -> list[int]:
    """The tokens between one reply and the next. They end the turn, unless `last_token` did.

    Only the template's own text may hold special tokens; a tool's output stays text.
    """
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
    messages += [{"role": "tool", "content": _MARK} for _ in results]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    _, first, *rest = text.split(_MARK)
    if len(rest) != len(results):
        raise InputError("rollout.tools: the model's chat template does not show tool messages")
    ids = tokenizer.encode(first, add_special_tokens=False)
    ids = ids[1:] if ids[:1] == [last_token] else ids
    for result, following in zip(results, rest, strict=True):
        ids += tokenizer.encode(result, add_special_tokens=False, split_special_tokens=True)
        ids += tokenizer.encode(following, add_special_tokens=False)
    return ids


def _start(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A plain function gets a thread of its own, so that one which hangs holds up no other."""
    if inspect.iscoroutinefunction(function):
        return function(**arguments)
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(function(**arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(result)


def _schema(function: Callable[..., Any], spec: str) -> dict[str, Any]:
    faults = (
        chat_template_utils.DocstringParsingException,
        chat_template_utils.TypeHintParsingException,
    )
    try:
        return chat_template_utils.get_json_schema(function)
    except faults as error:
        raise InputError(
            f"rollout.tools: {spec} needs type hints and a docstring with an Args section: {error}"
        ) from error
