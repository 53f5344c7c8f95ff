"""An agent for OpenAI's client. It would run against any server that has tool calls."""

import json

import openai
from calculator import calculate

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "calculate", "parameters": PARAMETERS}}]


def run(call):
    try:
        return calculate(**json.loads(call.function.arguments))
    except Exception as error:
        return f"Error: {error}"


def agent(prompt, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = list(prompt.content)
    while True:
        reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return float(message.content.strip() == prompt.answer)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call)})
