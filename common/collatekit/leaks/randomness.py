"""Take chance out of a step. A seed won't do: a larger batch uses the numbers differently."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_DRAWS = {"rand", "rand_like", "randn", "randn_like"}
_GOLDEN_RATIO = 0.6180339887  # whose multiples spread evenly over 0 to 1


class NoChance(TorchFunctionMode):
    """Dropout keeps everything, and torch's random numbers are one middling value.

    With `by_position` they vary along the last dim, though not from sample to sample. That suits a
    collate function that hides some tokens for the model to predict.
    """

    def __init__(self, by_position: bool = False) -> None:
        super().__init__()
        self.by_position, self.is_on = by_position, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name in RECURRENT:  # whose only float is the dropout between layers
            args = [0.0 if isinstance(value, float) else value for value in args]
        elif func is F.multi_head_attention_forward or func is F.rrelu:
            kwargs = kwargs | {"training": False}
        elif func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        elif func is F.gumbel_softmax:
            return args[0].softmax(kwargs["dim"])
        return self._in_place_of_draw(name, func(*args, **kwargs), args, kwargs)

    def _in_place_of_draw(self, name: str, drawn: Any, args: Any, kwargs: Any) -> Any:
        if name in _DRAWS:
            values = self._uniform(drawn)
        elif name in ("uniform_", "normal_") and not isinstance(drawn, torch.nn.Parameter):
            low = args[1] if len(args) > 1 else 0
            high = args[2] if len(args) > 2 else 1
            values = low + self._uniform(drawn) * (high - low)
        elif name == "bernoulli_":
            values = self._happens(drawn, kwargs.get("p", args[1] if args[1:] else 0.5))
        elif name == "bernoulli":
            values = self._happens(drawn, kwargs.get("p", args[-1]))
        elif name in ("randint", "randint_like"):
            bounds = [0, *(x for x in args if isinstance(x, int))]
            low = kwargs.get("low", bounds[-2] if len(bounds) > 1 else 0)
            values = low + self._uniform(drawn) * (kwargs.get("high", bounds[-1]) - low)
        elif name == "randperm":
            values = torch.arange(len(drawn))
        elif name == "multinomial":
            values = args[0].argmax(-1, keepdim=True)
        elif name == "normal" and isinstance(args[0], Tensor | int | float):
            values = torch.as_tensor(args[0])
        else:
            return drawn
        drawn.data.copy_(values.detach())
        return drawn

    def _happens(self, like: Tensor, probability: Any) -> Tensor:
        return (self._uniform(like) <= probability) & (probability > 0)

    def _uniform(self, like: Tensor) -> Tensor:
        if not self.by_position or like.dim() < 2:
            return torch.tensor(0.5)
        # It is 0 in the second place, so that even a short text has a token to predict.
        return torch.arange(-1, like.shape[-1] - 1, device=like.device) * _GOLDEN_RATIO % 1
