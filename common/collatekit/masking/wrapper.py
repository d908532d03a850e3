"""The module that `masked` returns: `Padded` in, `Ragged` inside, `Padded` out."""

import difflib
import json
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._core.records import leaves
from ..containers import Padded
from . import torch_private
from .alone import Call, Samples, intercepted, on_trial, run_alone
from .boundary import enter, leave
from .compiling import Compiler
from .dispatch import EscapeGuard, RouteSizes
from .table import Func, UnsupportedOperation, refusing

Alone = str | type[nn.Module]


def masked(
    model: nn.Module,
    *,
    alone: Alone | Iterable[Alone] = (),
    compile: bool | Mapping[str, Any] = False,
) -> nn.Module:
    """Make a model take `Padded` batches, and give each sample what it gives alone.

    The result shares the model's parameters, under the same names. What it can't make exact
    raises `UnsupportedOperation`. The submodules that `alone` names, by name or by class, run one
    sample at a time; "" is the whole model. `compile` is True, or options for `torch.compile`: the
    model and its masks are then compiled, once for each padded shape and mode.

    >>> from collatekit import Pad
    >>> net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> images = [torch.rand(3, 5, 9), torch.rand(3, 12, 4)]
    >>> together = masked(net)(Pad(dims=(-2, -1))(images))
    >>> torch.allclose(together[0], net(images[0][None])[0], atol=1e-6)
    True
    """
    alone = [alone] if isinstance(alone, str | type) else list(alone)
    options = compile if isinstance(compile, Mapping) else {} if compile else None
    if isinstance(model, Masked):
        if options is None and not alone:
            return model
        compile = model._compiler.options if model._compiler and options is None else compile
        return masked(model._wrapped, alone=[*model._alone, *alone], compile=compile)
    for name, module in model.named_modules():
        if torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedOperation(
                f"{_describe(name, module)} is compiled or scripted, which hides its operations.\n"
                "Fix: pass the plain Python module, as masked(model, compile=True) or without."
            )
    wrapper = Masked(model)
    wrapper._alone = tuple(dict.fromkeys(n for entry in alone for n in _names(model, entry)))
    wrapper._compiler = None if options is None else Compiler(options)
    return wrapper


def _names(model: nn.Module, entry: Alone) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    kind = entry if isinstance(entry, type) else ()
    names = [name for name, module in modules.items() if name == entry or isinstance(module, kind)]
    if not names:
        close = difflib.get_close_matches(str(entry), modules) or list(modules)[:4]
        raise ValueError(
            f"alone={entry!r} matches no module of {type(model).__name__}.\n"
            f"Fix: give a class, or a name from model.named_modules(), such as {close}."
        )
    for name in names:  # a ModuleList is never called, so it stands for its members
        if isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
            names += [f"{name}.{child}" for child, _ in modules[name].named_children()]
    return names


class Masked(torch_private.Alias):
    _alone: tuple[str, ...] = ()
    _compiler: Compiler | None = None

    @property
    def training(self) -> bool:
        return self._wrapped.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_wrapped" in vars(self):
            self._wrapped.training = mode

    def train(self, mode: bool = True) -> "Masked":
        self._wrapped.train(mode)  # which the model may override, to keep BatchNorm frozen
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.state_dict(*args, **kwargs)

    @torch_private.never_compiled  # torch.compile can't follow sizes that live in Python objects
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if Padded not in map(type, leaves((args, kwargs))):
            return self._wrapped(*args, **kwargs)
        if self._compiler:
            return self._compiler(self._wrapped, (args, kwargs), self._run_all, self._uncompiled)
        return self._uncompiled((args, kwargs))

    def _uncompiled(self, call: Call) -> Any:
        tracked = enter(call)
        try:
            return leave(refusing(self._run_all, tracked))
        except UnsupportedOperation as error:
            reason = f"Python code {error}" if str(error).startswith("needs") else error
            place, fix = self._innermost_module(error), self._fix(*call)
            raise UnsupportedOperation(f"in {place}: {reason}.\nFix: {fix}") from error

    def _run_all(self, call: Call) -> Any:
        modules = {name: self._wrapped.get_submodule(name) for name in self._alone}
        with intercepted(modules, self._run_alone):
            return self._run(call)

    def _run(self, call: Call) -> Any:
        with EscapeGuard(), RouteSizes():
            return self._wrapped(*call[0], **call[1])

    def _run_alone(self, name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        module = self._wrapped.get_submodule(name)
        learned = vars(self).setdefault("_learned", {}).setdefault(name, {})
        return run_alone(module, forward, learned, (args, kwargs))

    def _fix(self, args: Any, kwargs: Any) -> str:
        """One more pass, in which a module that is refused runs alone, or else its parent does."""
        needed = list(self._alone)

        def attempt(name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
            finish = (lambda output: output) if name else leave
            if name not in needed:
                with suppress(UnsupportedOperation):
                    return finish(refusing(forward, *args, **kwargs))
            output = finish(self._run_alone(name, forward, *args, **kwargs))
            needed[:] = [n for n in needed if name and not f"{n}.".startswith(f"{name}.")] + [name]
            return output

        try:
            with on_trial(self._wrapped), intercepted(dict(self._wrapped.named_modules()), attempt):
                self._run(enter((args, kwargs)))
        except Exception as error:  # whatever it is, the first refusal is what matters
            return (
                "rewrite that step, or add a handler with collatekit.masking.handles. "
                f"alone= doesn't help, since {error}."
            )
        names = json.dumps(needed[0] if len(needed) == 1 else needed, ensure_ascii=False)
        return f"masked(model, alone={names}) runs that part one sample at a time."

    def _innermost_module(self, error: Exception) -> str:
        names = {id(module): name for name, module in self._wrapped.named_modules()}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(frames[-1])]
        owners = [owner.module if isinstance(owner, Samples) else owner for owner in owners]
        module = next((owner for owner in owners if id(owner) in names), self._wrapped)
        return _describe(names[id(module)], module)


def _describe(name: str, module: object) -> str:
    return f'module "{name}" ({type(module).__name__})' if name else type(module).__name__
