"""What a refusal says: the module that it arose in, and an `alone=` that has been tried."""

import json
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .alone.split_call import SplitCall
from .boundary import enter, leave, new_pass
from .extent import SampleTooSmall
from .forward_pass import forward_pass
from .intercepting import intercepted
from .plain_batches import PlainBatch, written
from .running import Runner
from .table import Call, Func, NeedsOneNumber, UnsupportedOperation, refusing
from .trials import copied_arguments, trial_run


def explained(
    error: UnsupportedOperation, runner: Runner, call: Call, plain: PlainBatch | None
) -> UnsupportedOperation:
    """`plain` is the call as the user made it, if that was with `masks=`."""
    reason = str(error)
    if isinstance(error, NeedsOneNumber) and error.operation is None:
        reason = f"Python code {reason}"
    place = _innermost_module(runner.model, error)
    alone = None
    if isinstance(error, SampleTooSmall):
        fix = "leave that sample out, or lengthen it. It fails alone too."
    elif other_masks := _other_masks(runner, plain):
        fix = other_masks
    else:
        fix, alone = _alone_as_a_fix(runner, call, plain)
    refusal = UnsupportedOperation(f"in {place}: {reason}.\nFix: {fix}")
    refusal.alone = alone
    return refusal


def describe(name: str, module: object) -> str:
    return f'module "{name}" ({type(module).__name__})' if name else type(module).__name__


def _innermost_module(model: nn.Module, error: Exception) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    scopes = [frame.f_locals for frame, _ in traceback.walk_stack(frames[-1])]
    owners = [scope.get("self", scope.get("split")) for scope in scopes]
    owners = [owner.module if isinstance(owner, SplitCall) else owner for owner in owners]
    module = next((owner for owner in owners if id(owner) in names), model)
    return describe(names[id(module)], module)


def _other_masks(runner: Runner, plain: PlainBatch | None) -> str | None:
    """Labels that ignore real tokens seem shorter than their text, if they name their pad value."""
    for other in plain.other_readings() if plain else ():
        with suppress(UnsupportedOperation):
            if _failure(runner, other.with_padded(set())) is None:
                return f"use {written(other.masks)}, since the pad value is at real positions too."
    return None


def _alone_as_a_fix(runner: Runner, call: Call, plain: PlainBatch | None) -> tuple[str, Any]:
    """The fix in words, and the `alone=` in it. That is None if none gets past the refusal."""
    choices: list[tuple[str, ...]] = [("",)]
    with suppress(Exception):  # this trial may fail, and the whole model still run alone
        needed = _refused_modules(runner, call)
        choices = [_with_their_like(runner.model, needed), needed, *choices]
    for names in dict.fromkeys(choices):
        failure = _failure(replace(runner, alone=names), call)
        if failure is None:
            alone = names[0] if len(names) == 1 else list(names)
            masks = f"{written(plain.masks)}, " if plain else ""
            line = f"masked(model, {masks}alone={json.dumps(alone, ensure_ascii=False)})"
            return f"{line} runs that part one sample at a time.", alone
    fix = "rewrite that step, or add a handler with collatekit.masking.handles."
    return f"{fix} alone= doesn't help, since {failure}.", None


def _failure(runner: Runner, call: Call) -> Exception | None:
    """What goes wrong in a trial of this call, if anything does."""
    try:
        with trial_run(runner.model, call, torch.is_grad_enabled()):
            replace(runner, learned={}).run(copied_arguments(call))
    except Exception as error:
        return error
    return None


def _refused_modules(runner: Runner, call: Call) -> tuple[str, ...]:
    """One more pass, in which a module that is refused runs alone, or else its parent does."""
    needed = list(runner.alone)

    def attempt(name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        if name not in needed:
            with suppress(UnsupportedOperation):
                return refusing(forward, *args, **kwargs)
        output = runner.run_module_alone(name, forward, *args, **kwargs)
        needed.append(name)
        return output

    model, tracked = runner.model, enter(copied_arguments(call))
    modules = dict(model.named_modules())
    with trial_run(model, call), forward_pass(new_pass(tracked)), intercepted(modules, attempt):
        leave(runner.forward(tracked))
    return _outermost(needed)


def _with_their_like(model: nn.Module, needed: tuple[str, ...]) -> tuple[str, ...]:
    """Also the other modules of their classes, which only this batch's sizes may have spared."""
    kinds = {type(model.get_submodule(name)) for name in needed} - {nn.Sequential}
    alike = [name for name, module in model.named_modules() if type(module) in kinds]
    alike = [name for name in alike if not any(_is_inside(inner, name) for inner in needed)]
    names = _outermost([*needed, *alike])
    return tuple(name for name, _ in model.named_modules(remove_duplicate=False) if name in names)


def _outermost(names: list[str]) -> tuple[str, ...]:
    return tuple(n for n in dict.fromkeys(names) if not any(_is_inside(n, m) for m in names))


def _is_inside(inner: str, outer: str) -> bool:
    return inner != outer and (outer == "" or inner.startswith(f"{outer}."))
