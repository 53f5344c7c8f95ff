"""LoRA through peft. Outside the actor, weights are merged and keep the base model's names."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

ADAPTER = "default"


def add(model: Any, rank: int, alpha: float | None) -> None:
    """Freeze the model, and give every linear layer but the output an adapter."""
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, target_modules="all-linear")
    peft.inject_adapter_in_model(config, model, ADAPTER)
    model.to(model.dtype).eval()


def _layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def disabled(model: Any) -> Iterator[None]:
    """Compute as the base model. peft's own switch would change what a back end trains."""
    layers = _layers(model).values()
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


class Merger:
    """Maps a base model's tensor to the parameters that it is made from. Also without adapters."""

    def __init__(self, model: Any) -> None:
        self._layers = _layers(model)

    def sources(self, name: str) -> list[str]:
        module, _, leaf = name.rpartition(".")
        if module not in self._layers:
            return [name]
        adapters = [f"{module}.lora_{side}.{ADAPTER}.weight" for side in "AB"]
        return [f"{module}.base_layer.{leaf}", *adapters * (leaf == "weight")]

    def merge(self, name: str, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        base, a, b = parts
        layer = self._layers[name.rpartition(".")[0]]
        change = layer.scaling[ADAPTER] * (b.float() @ a.float())
        return (base + (change.T if layer.fan_in_fan_out else change)).to(base.dtype)
