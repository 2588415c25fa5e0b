"""`plait.kernel`: checks a call against the signature, finds its code, and remembers both."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait import launched
from plait.base.errors import TraceError
from plait.base.portable import Portable
from plait.base.source import user_line
from plait.capture import arrays, trust
from plait.capture.spec import Spec
from plait.kernels import launches, operands, tuning
from plait.kernels.constants import frozen, while_unchanged
from plait.kernels.fused import TracedCall
from plait.kernels.launches import kind_of
from plait.kernels.program import KernelProgram, examples
from plait.kernels.runners import compiled_runner, eager_runner, rehearse
from plait.kernels.signature import Binding, Definition
from plait.kernels.variants import Variants
from plait.lang.memory import NO_STORE_TO_INPUT
from plait.lang.tracer import KindError
from plait.program import Program, checked_target, default_target
from plait.runtime.targets import AUTOMATIC, CPU, Machine, machine_for
from plait.streams import gpu
from plait.streams.detour import via_host
from plait.streams.dispatch import first_promise, has_tensors, on_tensors
from plait.streams.overloaded import Overloaded
from plait.trace import Tracer
from plait.trace.dispatch import record, thread

_Entry: TypeAlias = tuple[Callable[[], bool], Callable[..., Any]]
"""A test of whether a function is still right for its calls, and the function."""

_MOST_CALLS = 1024
_ARRAY = np.ndarray


class Kernel(Portable, Overloaded[..., Any], trust.SelfGuarding):
    """A function in the tile language, to be called on arrays. `plait.kernel` makes it."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(
        self, definition: Definition, variants: Variants, tuner: tuning.Tuner | None, target: str | None
    ) -> None:
        functools.update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type, unused-ignore]
        self._definition, self._variants, self._tuner, self._target = definition, variants, tuner, target
        self._named_target = target
        self._calls: dict[Hashable, _Entry] = {}
        self._others: dict[str, Kernel] = {}

    def on(self, target: str) -> Kernel:
        """The same kernel on another target, such as "cuda", "sim", or "eager" to run it as Python."""
        if (target := checked_target(target)) not in self._others:
            self._others[target] = Kernel(self._definition, self._variants, self._tuner, target)
        return self._others[target]

    def compile(self, /, *args: Any, **kwargs: Any) -> Program[Any]:
        """Compile for these arguments, among which a `Spec` may stand for any array."""
        given, constants = self._definition.arrange(args, kwargs)
        device, values = gpu.common_device(given), examples(self._definition, given, constants)
        binding = self._bind(values, constants, self._planned(values, constants), device)
        fixed = Kernel(self._definition, self._variants, None, self._target)
        code = self._variants.find(binding)[0].code(machine_for(self._chosen_target(), device))
        return KernelProgram(fixed, self._definition, binding, code)

    def __repr__(self) -> str:
        return f"<plait kernel {self._definition.name} {self._definition.signature}>"

    @property
    def _is_copy(self) -> bool:  # type: ignore[override]
        return self._variants.is_copy

    def _origin(self) -> object:
        return self._definition

    def _parts(self) -> tuple[Any, ...]:
        own = self._definition
        return own.function, own.signature, own.grid, own.out

    def _settings(self) -> tuple[Any, ...]:
        return self._tuner and self._tuner.configurations, self._named_target

    def _with(self, *settings: Any) -> Any:
        (tuned, target), own = settings, self._definition
        if target and frozen(tuned) == frozen(self._settings()[0]):
            return self.on(target)
        return Kernel(own, self._variants, tuned and tuning.Tuner(own, tuned), target)

    def _restore(self, *state: Any) -> None:
        *parts, tuned, target = state
        own = Definition(*parts)
        Kernel.__init__(self, own, Variants(own, is_copy=True), tuned and tuning.Tuner(own, tuned), target)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.tracer is not None:
            return record(thread.tracer, self._traced, args, kwargs)
        # The flags tell whether an array is aligned and writable.
        layouts = [
            (a.dtype, a.shape, a.strides, a.flags.num) if type(a) is _ARRAY else kind_of(a) for a in args
        ]
        key = (*layouts, frozen(kwargs)) if kwargs else tuple(layouts)
        if (known := self._calls.get(key)) is not None and known[0]():
            return known[1](*args)
        return self._first_call(args, kwargs, key)

    if not TYPE_CHECKING:
        __call__ = _call

    def _chosen_target(self) -> str:
        self._target = self._target or default_target()
        return self._target

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> Any:
        """Any call that is not yet known, or whose arguments have to be converted."""
        definition, count = self._definition, self._definition.inputs
        given, constants = definition.arrange(args, kwargs)
        is_on_gpu = any(map(gpu.is_on_gpu, given))
        if is_on_gpu or has_tensors(given):
            by_position = len(constants) == len(kwargs)
            if (first := first_promise(given)) is None:
                adapt = self._on_gpu if is_on_gpu else on_tensors
                run = functools.partial(adapt, functools.partial(self._call, **constants))
                if not by_position:
                    return run(*given)
                return _keep(self._calls, key, (while_unchanged(constants, _always), run))[1](*args)
            inputs = launches.inputs_of(definition, given, first.device)
            if by_position and len(args) == count and all(map(operator.is_, args, inputs)):
                return self._remember_launch(inputs, constants, key)(*args)
            return self._call(*inputs, **constants)
        views = [operands.viewed(definition, k, value) for k, value in enumerate(given)]
        ready = [operands.usable(view, k >= count) for k, view in enumerate(views)]
        if len(constants) == len(kwargs) and all(a is b for a, b in zip(given, ready, strict=True)):
            return self._remember(args, ready, constants, key)(*args)
        operands.check_apart(definition, views[count:])
        found = self._call(*ready, **constants)
        results, export = [], arrays.to_torch if any(map(arrays.is_tensor, given)) else lambda x: x
        for k, result in enumerate(found if isinstance(found, tuple) else (found,), count):
            if ready[k] is not views[k]:
                operands.write_back(views[k], result)
            arrays.note_write(given[k])
            results.append(export(result) if given[k] is None else given[k])
        return tuple(results) if isinstance(found, tuple) else results[0]

    def _on_gpu(self, call: Callable[..., Any], /, *args: Any) -> Any:
        definition = self._definition
        gpu.common_device(args)  # before anything asks the driver
        results = gpu.on_gpu(call, args, [operands.viewed(definition, k, x) for k, x in enumerate(args)])
        for output in args[definition.inputs :]:
            arrays.note_write(output)
        return results

    def _remember(
        self, args: tuple[Any, ...], values: list[Any], constants: dict[str, Any], key: Hashable
    ) -> Callable[..., Any]:
        """The function for all calls with this key."""
        definition, device = self._definition, gpu.device_among(values)
        by_plan: dict[Hashable, _Entry] = {}

        def prepare(values: list[Any], planned: Any) -> _Entry:
            binding = self._bind(values, constants, planned, device)
            return self._caller(binding, values[:length], functools.partial(self._call, **constants))

        def by_out(*args: Any) -> Any:  # `out=` may look at values, so it is asked at every call
            values = [*args, *[None] * (len(definition.names) - length)]
            known = by_plan.get(planned := self._planned(values, constants))
            if known is None or not known[0]():
                known = _keep(by_plan, planned, prepare(values, planned))
            return known[1](*args)

        length = len(args)
        asks = callable(definition.out) and any(value is None for value in values)
        is_right, run = (_always, by_out) if asks else prepare(values, self._planned(values, constants))
        return _keep(self._calls, key, (while_unchanged(constants, is_right), run))[1]

    def _planned(self, values: Sequence[Any], constants: Mapping[str, Any]) -> tuple[Spec, ...] | None:
        if all(value is not None for value in values):
            return None
        first = self._tuner.configurations[0] if self._tuner else {}
        return self._definition.planned(values[: self._definition.inputs], {**first, **constants})

    def _bind(self, values: Sequence[Any], constants: dict[str, Any], planned: Any, device: str) -> Binding:
        """It tunes if it has to, and if the values hold data."""
        definition, count = self._definition, self._definition.inputs
        layouts = [None if value is None else operands.layout_of(value) for value in values]
        if self._tuner is None:
            return definition.bind(layouts, constants, planned)

        def bind(chosen: dict[str, Any]) -> Binding:
            return definition.bind(layouts, chosen, planned and definition.planned(values[:count], chosen))

        if (machine := self._timed_on(device)) is None:
            return self._tuner.candidates(constants, bind, None)[0][1]
        trial = None
        if all(type(x) in operands.HELD or x is None or operands.is_number(x) for x in values):
            trial = tuning.trials(values, count, self._trial_caller, machine)
        candidates = self._tuner.candidates(constants, bind, self._variants)
        return self._tuner.choose(candidates, self._variants, trial, machine)

    def _timed_on(self, device: str) -> Machine | None:
        """Times mean nothing on an interpreter, and a named architecture need not be at hand."""
        target = self._chosen_target()
        is_timed = target in (AUTOMATIC, "cpu", "cuda") or (device != CPU and target != "eager")
        return machine_for(target, device) if is_timed else None

    def _trial_caller(self, binding: Binding, values: Sequence[Any]) -> Callable[..., Any]:
        return self._caller(binding, values, self._call)[1]

    def _caller(self, binding: Binding, given: Sequence[Any], again: Callable[..., Any]) -> _Entry:
        definition, target = self._definition, self._chosen_target()
        passed = [k < len(given) and given[k] is not None for k in range(len(definition.names))]
        device = gpu.device_among(given)
        if target == "eager":
            run = eager_runner(definition, binding, passed)
            run = run if device == CPU else functools.partial(via_host, run)
            return _never, operands.caller(definition, given, run, again)
        variant, sizes = self._variants.find(binding)
        run = compiled_runner(definition, binding, passed, variant, sizes, machine_for(target, device))
        return variant.is_fresh, operands.caller(definition, given, run, again)

    def _remember_launch(
        self, inputs: list[Any], constants: dict[str, Any], key: Hashable
    ) -> Callable[..., Any]:
        """As `_remember`. It finds the mistakes, and leaves compiling and tuning to the device thread."""
        definition, target, tuner = self._definition, self._chosen_target(), self._tuner
        values, absent = launches.described(inputs), [None] * (len(definition.names) - len(inputs))
        layouts = [*map(operands.layout_of, values), *absent]

        def bind(chosen: dict[str, Any]) -> Binding:
            return definition.bind(layouts, chosen, definition.planned(values, chosen))

        traced = None if target == "eager" else self._variants
        try:
            candidates = (
                tuner.candidates(constants, bind, traced) if tuner else [(constants, bind(constants))]
            )
            variants, is_fresh = self._variants.pinned([binding for _, binding in candidates if traced])
            if not traced and (mistake := rehearse(definition, candidates[0][1])[0]) is not None:
                raise mistake
        except TraceError as error:
            if error.remedy == NO_STORE_TO_INPUT:
                raise launched.refusal(error) from None
            raise
        prepare = functools.partial(self._pinned_caller, candidates, variants)
        launcher = launches.launcher(
            definition, candidates[0][1], inputs, prepare, target in (AUTOMATIC, "cpu")
        )
        asks = callable(definition.out) and any(map(operands.is_number, inputs))  # it may read their values
        _keep(self._calls, key, (is_fresh if traced and not asks else _never, launcher))
        return launcher

    def _pinned_caller(
        self, candidates: Sequence[tuple[dict[str, Any], Binding]], variants: Variants, given: Sequence[Any]
    ) -> Callable[..., Any]:
        """For arrays that come after the call was bound and traced. It asks `grid` and `out` nothing more."""
        definition, count = self._definition, self._definition.inputs
        fixed = Kernel(definition, variants, None, self._chosen_target())
        values = [*given, *[None] * (len(definition.names) - len(given))]
        candidates = [(constants, launches.placed(binding, values)) for constants, binding in candidates]
        binding = candidates[0][1]
        if self._tuner is not None and (machine := self._timed_on(gpu.device_among(values))) is not None:
            trial = tuning.trials(values, count, fixed._trial_caller, machine)
            binding = self._tuner.choose(candidates, variants, trial, machine)
        return fixed._caller(binding, given, fixed._call)[1]

    def _traced(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, constants = self._definition.arrange(args, kwargs)
        constants = tracer.original(dict(constants))
        if tracer.changed:
            tuned = self._tuner.configurations if self._tuner else ()
            reach = self._definition.reach(constants, *tuned)
            tracer.read_aside.append((len(tracer.changed), reach.arrays))
        if self._tuner is None:
            results = TracedCall(tracer, self._definition, given, constants).compiled(self._variants)
        else:
            call = TracedCall(tracer, self._definition, given, {**self._tuner.configurations[0], **constants})
            candidates = self._tuner.candidates(
                constants,
                lambda each: TracedCall(tracer, self._definition, given, each).binding,
                self._variants,
            )
            variants, is_fresh = self._variants.pinned([binding for _, binding in candidates])
            tracer.guards[tracer.term(is_fresh)] = True
            if all(binding.is_concrete for _, binding in candidates):  # as in every launch
                run = launches.by_strides(functools.partial(self._pinned_caller, candidates, variants))
            else:
                fixed = Kernel(self._definition, variants, self._tuner, self._target)
                run = functools.partial(fixed._call, **constants)
            results = call.at_run_time(run)
        return results[0] if len(results) == 1 else results


def _always() -> bool:
    return True


def _never() -> bool:
    return False


def _keep(cache: dict[Hashable, _Entry], key: Hashable, entry: _Entry) -> _Entry:
    if len(cache) >= _MOST_CALLS:
        cache.clear()
    cache[key] = entry
    return entry


def kernel(signature: str, grid: Any = None, *, out: Any = None) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a kernel of a function that is written in `plait.lang`.

    `signature` names the sizes of the inputs and outputs, as in "(m,k),(k,n)->(m,n)". `grid` is a tuple, or
    a function of sizes and constants by name, and the kernel runs once for each point of it. `out` takes
    the inputs, and gives a `Spec` for each output that the caller may leave out.
    """
    if callable(signature):
        raise KindError("a kernel needs its signature", user_line(), 'Write @plait.kernel("(n),(n)->(n)").')

    def decorate(function: Callable[..., Any]) -> Kernel:
        if isinstance(function, Kernel) or not callable(function):
            problem = f"plait.kernel takes a function, but got {function!r}"
            raise KindError(problem, user_line(), "Put it directly above the `def`.")
        definition = Definition(function, signature, grid, out)
        return Kernel(definition, Variants(definition), None, None)

    return decorate


def autotune(configurations: Iterable[Mapping[str, Any]]) -> Callable[[Kernel], Kernel]:
    """Choose among these values for a kernel's constants by timing them, at the first call for each size.

    The winner is printed, and remembered on disk. Timing never touches the caller's outputs.
    """

    def decorate(untuned: Kernel) -> Kernel:
        if not isinstance(untuned, Kernel):
            problem = f"plait.autotune takes a kernel, but got {untuned!r}"
            raise KindError(problem, user_line(), "Put @plait.autotune above @plait.kernel.")
        own = untuned._definition
        tuner = tuning.Tuner(own, tuning.checked_configurations(own, configurations))
        return Kernel(own, untuned._variants, tuner, untuned._named_target)

    return decorate
