"""LoRA through peft. Outside the actor, weights are merged and keep the base model's names."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Linear

from rlhf.models import parts

ADAPTER = "default"


def add(model: Any, rank: int, alpha: float | None, towers: bool = False) -> None:
    """Freeze the model, and give every expert, and every linear layer but the output, an adapter.

    Routers get none. Nor does a state-space mixer's output, which its fused kernels would ignore.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

    head = getattr(model, "score", None)
    skipped = {model.get_output_embeddings(), head}
    skipped |= {m.out_proj for m in parts.mixers(model) if hasattr(m, "D")}
    if parts.experts(model):
        skipped |= {m for name, m in model.named_modules() if name.endswith((".router", ".gate"))}
    if not towers:
        skipped |= {m for tower in parts.towers(model).values() for m in tower.modules()}
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, Linear | Conv1D) and module not in skipped
    ]
    stacked = [
        f"{module}.{name}"
        for module, experts in parts.experts(model).items()
        for name, parameter in experts.named_parameters()
        if parameter.ndim == 3
    ]
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha or 2 * rank, target_modules=linear, target_parameters=stacked
    )
    peft.inject_adapter_in_model(config, model, ADAPTER)
    for layer in _layers(model).values():
        layer.lora_A.to(model.dtype)
        layer.lora_B.to(model.dtype)
    if head:  # A reward model's is trained whole.
        head.requires_grad_(True)
    model.eval()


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
        self._paths = {_unwrapped(name): name for name in model.state_dict()}
        self._adapted = {
            f"{_unwrapped(name)}.{getattr(layer, 'parameter_name', 'weight')}": (name, layer)
            for name, layer in _layers(model).items()
        }

    def sources(self, name: str) -> list[str]:
        if name not in self._adapted:
            return [self._paths[name]]
        module, _ = self._adapted[name]
        return [self._paths[name], *(f"{module}.lora_{side}.{ADAPTER}.weight" for side in "AB")]

    def merge(self, name: str, whole: dict[str, Tensor]) -> Tensor:
        """`whole` holds its `sources`."""
        tensors = [whole[source] for source in self.sources(name)]
        if len(tensors) == 1:
            return tensors[0]
        (base, a, b), (_, layer) = tensors, self._adapted[name]
        if base.ndim == 2:
            change = layer.scaling[ADAPTER] * (b.float() @ a.float())
            return (base + (change.T if layer.fan_in_fan_out else change)).to(base.dtype)
        a, b = a.unflatten(0, (len(base), -1)), b.unflatten(1, (-1, len(base))).permute(2, 0, 1)
        factors = (a.mT, b.mT) if layer.get_base_layer().is_transposed else (b, a)
        return base.baddbmm(*factors, alpha=layer.scaling[ADAPTER])


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")
