"""Flattens a task's nested calls into a list, in the order in which Dask would make them.

>>> import operator
>>> task = Task("key", operator.neg, Task(None, operator.add, TaskRef("x"), 1))
>>> calls, result = flatten(task, {"x": 2}, on_host=True)
>>> for call in calls:
...     call.result.value = call()
...     print(call.record.path, call.result.value)
_operator.add 3
_operator.neg -3
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeGuard

from dask.order import order
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from dask_devbuf._compat.distributed import DictNode
from dask_devbuf._steps.recognition import APPLY, LIST, SUBGRAPH, path_of, recognise, record_of
from dask_devbuf._steps.record import StepRecord


class Slot:
    """Holds an argument or a result, and drops it after its last use."""

    __slots__ = ("pins", "uses", "value")

    def __init__(self, value: Any = None) -> None:
        self.value = value
        #: The number of uses by calls that are still to come.
        self.uses = 0
        #: The number of uses by deferred calls, which may yet have to be made on real arrays.
        self.pins = 0

    def drop_if_unused(self) -> None:
        if not (self.uses or self.pins):
            self.value = None


class Call:
    """One step of a task, with slots for its arguments and its result."""

    __slots__ = ("args", "func", "kwargs", "operands", "record", "result")

    def __init__(self, func: Callable[..., Any], args: list[Slot], kwargs: dict[str, Slot]) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.operands = (*args, *kwargs.values())
        self.record = recognise(func, len(args), self.keywords())
        self.result = Slot()
        for slot in self.operands:
            slot.uses += 1

    def keywords(self) -> dict[str, Any]:
        return {name: slot.value for name, slot in self.kwargs.items()}

    def __call__(self) -> Any:
        return self.func(*[slot.value for slot in self.args], **self.keywords())

    def replace(self, position: int) -> Slot:
        """Give an argument a slot of its own, since other calls may use the present one."""
        old, new = self.args[position], Slot()
        old.uses, new.uses = old.uses - 1, 1
        old.drop_if_unused()
        self.args[position] = new
        self.operands = (*self.args, *self.kwargs.values())
        return new

    def release(self) -> None:
        """Give up the operands. Call this once the call has been made or deferred."""
        for slot in self.operands:
            slot.uses -= 1
            slot.drop_if_unused()


def _is_plain_task(node: object) -> TypeGuard[Task]:
    return isinstance(node, Task) and type(node).__call__ is Task.__call__


def _is_subgraph(task: Task) -> bool:
    is_named = path_of(task.func) == SUBGRAPH
    return is_named and not task.kwargs and type(task.args[0]) is dict


def _without_apply(task: Task) -> Task:
    """The plain call that ``apply(func, [args], {keywords})`` stands for, or else *task*."""
    if path_of(task.func) != APPLY or len(task.args) != 3 or task.kwargs:
        return task
    func, args, keywords = task.args
    is_list = _is_plain_task(args) and path_of(args.func) == LIST
    if not is_list or type(keywords) is not DictNode or isinstance(func, GraphNode | TaskRef):
        return task
    names, values = keywords.args[::2], keywords.args[1::2]
    # Task takes one keyword for itself.
    if not callable(func) or any(type(n) is not str or n == "_data_producer" for n in names):
        return task
    return Task(task.key, func, *args.args, **dict(zip(names, values, strict=True)))


def contents(node: Any) -> Iterator[Task | DataNode]:
    """The calls and the data inside a task, in no particular order."""
    if not _is_plain_task(node):
        return
    if _is_subgraph(node):
        inside = (*node.args[0].values(), *node.args[3:])
    else:
        yield (node := _without_apply(node))
        inside = node.args
    for each in inside:
        if isinstance(each, Task):
            yield from contents(each)
        elif isinstance(each, DataNode):
            yield each


def record_of_task(task: Task) -> StepRecord:
    return recognise(task.func, len(task.args), task.kwargs)


def _reuses_temporary(task: Task) -> bool:
    """Whether NumPy's operator can write its result over an operand that has no other reference.

    Dask's own graphs give every array a key, and so a second reference.
    """
    return record_of(task.func).is_operator and any(
        isinstance(arg, Task) and not record_of_task(arg).is_compiled for arg in task.args
    )


class Calls(list[Call]):
    #: Whether an operator stays one call with its operands, where that saves NumPy a temporary.
    keeps_temporaries = True


def flatten(task: Task, data: Mapping[Any, Any], *, on_host: bool) -> tuple[list[Call], Slot]:
    """Return the calls of *task* and the slot of its result. *data* has its dependencies."""
    calls = Calls()
    calls.keeps_temporaries = on_host
    result = _visit(task, {key: Slot(data[key]) for key in task.dependencies}, calls)
    result.uses += 1
    return calls, result


def _visit(node: Any, slots: Mapping[Any, Slot], calls: Calls) -> Slot:
    if isinstance(node, TaskRef):
        return slots[node.key]
    if not isinstance(node, GraphNode):
        return Slot(node)
    if type(node) is Alias:
        return slots[node.target]
    if type(node) is DataNode:
        return Slot(node.value)
    if not _is_plain_task(node) or (calls.keeps_temporaries and _reuses_temporary(node)):
        keys = list(node.dependencies)
        calls.append(Call(_as_unknown_step(node, keys), [slots[key] for key in keys], {}))
    elif _is_subgraph(node):
        return _visit_subgraph(node, slots, calls)
    else:
        node = _without_apply(node)
        args = [_visit(arg, slots, calls) for arg in node.args]
        kwargs = {name: _visit(arg, slots, calls) for name, arg in node.kwargs.items()}
        calls.append(Call(node.func, args, kwargs))
    return calls[-1].result


def _as_unknown_step(node: Any, keys: list[Any]) -> Callable[..., Any]:
    """Wrap *node* as a function of the values of *keys*, named after the node's own function."""

    @functools.wraps(getattr(node, "func", type(node)), updated=())
    def call(*values: Any) -> Any:
        return node(dict(zip(keys, values, strict=True)))

    return call


def _visit_subgraph(task: Task, slots: Mapping[Any, Slot], calls: Calls) -> Slot:
    graph, result_key, keys, *arguments = task.args
    inner = {key: _visit(arg, slots, calls) for key, arg in zip(keys, arguments, strict=True)}
    for key in _in_dasks_order(graph, inner.keys()):
        inner[key] = _visit(graph[key], inner, calls)
    return inner[result_key]


def _in_dasks_order(graph: dict[Any, Any], given: Collection[Any]) -> list[Any]:
    """The keys to compute, in Dask's order. Another order could hold more arrays at once.

    Ordering takes longer than tracing, so it is cached. The tasks of one array share an entry,
    because they differ only in the indices of their keys.
    """
    keys = [*given, *(key for key in graph if key not in given)]
    positions = {key: position for position, key in enumerate(keys)}
    outline = []
    for key in keys:
        is_data = key in given or type(graph[key]) is DataNode
        needs = None if is_data else frozenset([positions[k] for k in graph[key].dependencies])
        outline.append((str(key[0] if type(key) is tuple else key), needs))
    return [keys[position] for position in _order_of(tuple(outline)) if position >= len(given)]


@functools.lru_cache(maxsize=256)
def _order_of(outline: tuple[tuple[str, frozenset[int] | None], ...]) -> list[int]:
    """Each step has a name and the positions of the steps that it needs, or None if it is data."""
    keys = [(name, position) for position, (name, _) in enumerate(outline)]
    graph: dict[Any, Any] = {key: DataNode(key, None) for key in keys}
    for key, (_, needs) in zip(keys, outline, strict=True):
        if needs is not None:
            graph[key] = Task(key, tuple, *(TaskRef(keys[each]) for each in needs))
    priorities = order(graph)
    return sorted(range(len(keys)), key=lambda position: priorities[keys[position]])
