"""A transformers model as one module from `Inputs` to values for the live tokens."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.training.backends.hf import attention, ulysses
from rlhf.training.backends.hf.compiling import for_all_lengths
from rlhf.training.backends.hf.head import Head
from rlhf.training.backends.hf.inputs import Inputs


class Network(nn.Module):
    """It stays in eval mode, so dropout is off: a pass that is repeated gives the same result."""

    temperature = 1.0

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.own_attention = model.config._attn_implementation

    def layers(self) -> list[nn.Module]:
        return [m for m in self.modules() if isinstance(m, GradientCheckpointingLayer)]

    def use_packing(self, packed: bool) -> None:
        self.model.set_attn_implementation(attention.NAME if packed else self.own_attention)

    def tune_layers(self, compiled: bool, recomputed: bool) -> None:
        """One compilation serves every layer and every length."""
        for layer in self.layers():
            forward: Any = for_all_lengths(layer.forward) if compiled else layer.forward
            if recomputed:
                # ZeRO 3 empties a parameter after use, which the shape check takes for a fault.
                forward = functools.partial(
                    checkpoint, forward, use_reentrant=False, determinism_check="none"
                )
            layer.forward = forward

    def forward(self, inputs: Inputs, plain: bool = False) -> tuple[Tensor, ...]:
        """With `plain`, the first result by the model's own forward pass, for comparison."""
        if plain:
            return (self.plain(inputs),)
        segments = inputs.segments
        if segments is None or segments.group is None:
            hidden = self.hidden(inputs.ids, inputs.positions, segments)
            return self.outputs(hidden[inputs.predictors], inputs.targets)
        group = segments.group
        size = inputs.ids.shape[1] // group.size()
        own = slice(group.rank() * size, (group.rank() + 1) * size)
        hidden = self.hidden(inputs.ids[:, own], inputs.positions[:, own], segments)
        mine = inputs.predictors // size == group.rank()
        outputs = self.outputs(hidden[inputs.predictors[mine] - own.start], inputs.targets[mine])
        return tuple(ulysses.join(output, mine, group) for output in outputs)

    def hidden(self, ids: Tensor, positions: Tensor, segments: attention.Segments | None) -> Tensor:
        extra = {} if segments is None else {"segments": segments}
        body = self.model.base_model
        return body(input_ids=ids, position_ids=positions, use_cache=False, **extra)[0].flatten(
            0, 1
        )

    def outputs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def plain(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError


class Policy(Network):
    """Gives log-probs and entropies, after temperature."""

    def __init__(self, model: Any, temperature: float, compiled: bool = False) -> None:
        super().__init__(model)
        self.temperature = temperature
        model.set_output_embeddings(Head(model.get_output_embeddings(), temperature, compiled))

    def outputs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        return self.model.get_output_embeddings()(hidden, targets)

    def plain(self, inputs: Inputs) -> Tensor:
        logits = self.model(input_ids=inputs.ids, use_cache=False).logits.flatten(0, 1)
        scaled = logits[inputs.predictors].float() / self.temperature
        return scaled.log_softmax(-1).gather(-1, inputs.targets[:, None])[:, 0]


class ValueModel(Network):
    """Gives the value of the state before each live token."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        width = body.config.get_text_config().hidden_size
        self.value = nn.Linear(width, 1, dtype=body.dtype)
        nn.init.normal_(self.value.weight, std=1 / (width + 1))
        nn.init.zeros_(self.value.bias)

    def outputs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        return (self.value(hidden)[:, 0].float(),)

    def plain(self, inputs: Inputs) -> Tensor:
        hidden = self.hidden(inputs.ids, inputs.positions, None)
        return self.outputs(hidden[inputs.predictors], inputs.targets)[0]
