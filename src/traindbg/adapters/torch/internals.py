"""Every private torch API that traindbg calls. Those that it wraps are in `hooks/patches.py`."""

from __future__ import annotations

import json
import math
import os
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import dataloader

from traindbg.core.errors import TraindbgError, raise_if_from_signal_handler

Function = TypeVar("Function", bound=Callable[..., Any])

# Those without which nothing can be watched. Any other that is missing turns off only the part that uses it.
ESSENTIAL = (
    "_C.DisableTorchFunction",
    "_C._DisableTorchDispatch",
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_sequence_nr",
    "_C._current_autograd_node",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_tracing_state",
    "_C._is_any_autocast_enabled",
    "_C._len_torch_function_stack",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "autograd._engine_run_backward",
    "nn.modules.batchnorm._BatchNorm",
    "nn.modules.dropout._DropoutNd",
)


def require(names: tuple[str, ...]) -> None:
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            raise TraindbgError(
                f"torch {torch.__version__} has no torch.{name}, which traindbg needs. "
                "Upgrade traindbg, or use an earlier torch"
            ) from None


require(ESSENTIAL)


def imported(module: str, name: str) -> Any:
    """A class of a module that the job has imported, or else an empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


@contextmanager
def hidden() -> Iterator[None]:
    """Keeps our own torch ops from the job's modes and tensor subclasses, which may count or cache them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_wrapped(tensor: Tensor) -> bool:
    """Whether this is a wrapper of `torch.func` or functionalization, with no memory of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor or of a ZeRO-3 parameter; any other tensor as it is."""
    attributes = vars(tensor)
    return getattr(tensor, "_local_tensor", tensor) if attributes.get("ds_tensor") is None else attributes["ds_tensor"]


def is_partitioned(parameter: Tensor) -> bool:
    """Whether DeepSpeed's ZeRO-3 keeps it empty between its uses."""
    return "ds_tensor" in vars(parameter)


# The part of `hidden` that reading a tensor's attributes needs, at a fraction of its cost.
without_torch_function = torch._C.DisableTorchFunction


@contextmanager
def isolated() -> Iterator[None]:
    """Like `hidden`, and also out of reach of autocast, `torch.func` transforms and `torch.jit.trace`."""
    tracing = torch._C._get_tracing_state()
    if tracing:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with hidden(), torch._C._DisableAutocast(), torch._C._DisableFuncTorch():
            yield
    finally:
        if tracing:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def jagged_parts(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """A jagged tensor's buffer, offsets, lengths (None when it has no holes) and the buffer's ragged dimension."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx - 1  # type: ignore[attr-defined,return-value]


# Tensors


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError as error:
        raise_if_from_signal_handler(error)
        return 0


def stamp(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is written to, except through `data`, or is given other memory."""
    return version(tensor), storage_id(tensor)


def implementation_address(tensor: Tensor) -> int:
    return int(tensor._cdata)


def dispatch_keys(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def plain_dispatch_keys(backend: str) -> tuple[int, int]:
    """Those of a dense tensor with no wrapper and no lazy negation, and of one that was made in inference mode."""
    key = torch._C.DispatchKey
    inference = torch._C.DispatchKeySet(getattr(key, backend)).add(getattr(key, f"Autocast{backend}"))
    return inference.add(key.ADInplaceOrView).add(getattr(key, f"Autograd{backend}")).raw_repr(), inference.raw_repr()


def library_file() -> str:
    """The extension that links to all of libtorch."""
    return torch._C.__file__


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def dereference(reference: weakref.ref[Tensor]) -> Tensor | None:
    """A tensor that only C++ still holds has to be told that Python holds it again."""
    tensor = reference()
    if tensor is not None and hasattr(tensor, "_fix_weakref"):
        with without_torch_function():
            tensor._fix_weakref()
    return tensor


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as that memory lives."""
    try:
        return int(local_shard(tensor).untyped_storage()._cdata)
    except RuntimeError:  # Sparse and other layouts have no single storage.
        return int(tensor._cdata)


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The live tables of a leaf's gradient hooks."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


# Modules

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
CHECKPOINTED = "_checkpoint_wrapped_module"  # The one child of what `checkpoint_wrapper` makes.
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd


def global_module_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES]


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made this module."""
    return isinstance(module, imported("torch._dynamo.eval_frame", "OptimizedModule"))


def modules_of(root: nn.Module) -> list[nn.Module]:
    """As `modules()`, which the user's class may override."""
    found, pending = {}, [root]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            pending += reversed([child for _, child in vars(module).get(CHILDREN, {}).items()])
    return list(found.values())


def device_of_inputs(module: nn.Module) -> torch.device | None:
    """Where a data-parallel wrapper moves its inputs, if it does."""
    moves = vars(module).get("device_ids") or is_fsdp1(module) or _fsdp_state(module) is not None
    return next((parameter.device for parameter in module.parameters()), None) if moves else None


def call_without_wrapper_frame(module: nn.Module, /) -> Callable[..., Any]:
    """What `Module.__call__` passes a call on to."""
    return module._compiled_call_impl or module._call_impl


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside what `torch.compile` and data parallelism put around it."""
    while True:
        if is_compiled(module):
            module = vars(module)[CHILDREN]["_orig_mod"]
        elif isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif issubclass(type(module), imported("deepspeed.runtime.engine", "DeepSpeedEngine")):
            module = vars(module)[CHILDREN]["module"]
        else:
            return module


# Modes and tracers

is_jit_tracing = torch._C._get_tracing_state
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
in_func_transform = torch._C._are_functorch_transforms_active
_mode_count = torch._C._len_torch_function_stack
_pop_mode = torch._C._pop_torch_function_stack
_push_mode = torch._C._push_on_torch_function_stack


def is_traced() -> bool:
    """Whether ops run for `torch.jit.trace` or `torch.func`, and not as the job's own."""
    return bool(is_jit_tracing() or in_func_transform())


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Takes a mode off this thread's stack, and returns how many lay above it; None if it was not there."""
    count = _mode_count()
    if count == 0:
        return None
    top = _pop_mode()
    if top is mode:  # Nearly always.
        return 0
    above, found = [top], None
    for _ in range(count - 1):
        top = _pop_mode()
        if top is mode:
            found = len(above)
            break
        above.append(top)
    while above:
        _push_mode(above.pop())
    return found


def insert_mode(mode: TorchFunctionMode, depth: int) -> None:
    """Puts a mode back under `depth` others, whose owners expect to find them on top."""
    if depth == 0:
        _push_mode(mode)
        return
    above = [_pop_mode() for _ in range(min(depth, _mode_count()))]
    _push_mode(mode)
    while above:
        _push_mode(above.pop())


def never_compiled(function: Function, *, nor_its_callees: bool) -> Function:
    """Keeps Dynamo from compiling a function that runs between the graphs of compiled code."""
    frames = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if nor_its_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function


def stand_in_for_compiled(wrapper: Any) -> None:
    """Has Dynamo treat our wrapper as it does its own: it unwraps it, and takes its file for one of torch's."""
    wrapper._torchdynamo_wrapper_id = id(wrapper)
    rules, file = sys.modules["torch._dynamo.trace_rules"], wrapper.__code__.co_filename
    if file not in rules.SKIP_DIRS:
        rules.SKIP_DIRS.append(file)
        rules._recompile_re()


def runs_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made it, or its own `compile` was called."""
    return is_compiled(module) or vars(module).get("_compiled_call_impl") is not None


def compiled_alone(module: nn.Module) -> Callable[..., Any]:
    """The module without the data parallelism around it or within it, and compiled if it was."""
    inner = unwrapped(module)
    while not is_compiled(module) and module is not inner:
        module = vars(module)[CHILDREN]["module"]
    return module if module is inner or module._orig_mod is inner else module.dynamo_ctx(inner)  # type: ignore[operator]


def break_graph() -> None:
    """To be called while Dynamo is tracing."""
    torch._dynamo.graph_break()


def graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return counters["stats"]["unique_graphs"] if counters and "stats" in counters else 0


def failed_guards() -> dict[CodeType, list[str]]:
    """Why Dynamo could not use what it had compiled for each function."""
    failures = dict(getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {}))
    return {code: list(map(str, failed)) for code, failed in failures.items() if failed}


@contextmanager
def run_eagerly() -> Iterator[None]:
    """Makes compiled code run as it was written, also when called from within compiled code."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    callback = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(callback)


# Autograd

# Every backward pass, by `backward` or `grad`, goes through this function of `torch.autograd`.
RUN_BACKWARD = "_engine_run_backward"
# `Function.apply` ends in this class's `apply`. Dynamo and cloudpickle look only at the first.
FunctionBase = torch.autograd.function._SingleLevelFunction


# A checkpoint that is not reentrant runs its function between this generator's first and second step.
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"


def registered_backward(function: type) -> Any:
    """What `torch.library.register_autograd` was given, if torch made this `autograd.Function` from that."""
    cells = getattr(function.backward, "__closure__", None) or ()  # type: ignore[attr-defined]
    return next(filter(None, (getattr(cell.cell_contents, "_backward_fn", None) for cell in cells)), None)


def compiles_backward() -> bool:
    return bool(imported("torch._dynamo.compiled_autograd", "compiled_autograd_enabled"))


def running_node() -> Node | None:
    """The autograd node whose derivative this thread is computing."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def nodes_behind(roots: Iterable[Node | None], enters: Callable[[Node], object] = lambda _: True) -> Iterator[Node]:
    """Each node of the graph once, the nearest first. It looks behind a node only if `enters` says so."""
    seen, pending = set[Node](), deque(roots)
    while pending:
        if (node := pending.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            if enters(node):
                pending += [following for following, _ in node.next_functions]


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def node_shape(node: Node) -> list[int]:
    """Of the first result of the op that made this node."""
    return list(node._input_metadata[0].shape)


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view that was made under `no_grad`, and then changed in place.
        return None


_hook_carrier = torch.empty(0, device="cpu")
GradientHooks = dict[int, Callable[[Tensor | None], object]]  # Just one, under the key 0.


def hook_gradient(node: Node, position: int, hook: Callable[[Tensor | None], object]) -> None:
    """Calls `hook` with the gradient of one of a node's results. Pickling the tensor does not meet it."""
    add_gradient_hooks(node, position, {0: hook})


def add_gradient_hooks(node: Node, position: int, hooks: GradientHooks) -> None:
    """Many nodes may share the same `hooks`."""
    if position:
        node.register_prehook(lambda gradients: hooks[0](gradients[position]))
    else:  # What `Tensor.register_hook` does, less the handle that takes most of its time.
        _hook_carrier._backward_hooks = hooks  # type: ignore[assignment]
        node._register_hook_dict(_hook_carrier)


def saved_tensors(node: Node) -> list[Tensor]:
    """What a running node kept of the forward pass, but for what a checkpoint or another hook would have to unpack."""
    tensors = []
    for raw in (name for name in dir(node) if name.startswith("_raw_saved_")):
        packed = getattr(node, raw)
        if all(
            each is None or not _may_have_hook(node, each) for each in (packed if type(packed) is tuple else [packed])
        ):
            saved = getattr(node, "saved_tensors" if custom_function(node) else raw.removeprefix("_raw"))
            tensors += [each for each in (saved if type(saved) is tuple else [saved]) if isinstance(each, Tensor)]
    return tensors


# torch 2.9 does not tell whether a saved tensor has hooks, so there we note which nodes were made under any.
SHOWS_UNPACK_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
_hooks_on = _hooked_until = 0


def note_saved_tensor_hooks(change: int) -> None:
    """With 1 as `saved_tensors_hooks` is entered, and -1 as it is left."""
    global _hooks_on, _hooked_until
    _hooks_on, _hooked_until = max(_hooks_on + change, 0), max(_hooked_until, next_node_number())


def _may_have_hook(node: Node, packed: Any) -> bool:
    return (
        packed.unpack_hook is not None if SHOWS_UNPACK_HOOKS else bool(_hooks_on) or node_number(node) < _hooked_until
    )


def saved(node: Node, name: str) -> Any:
    """One thing that a node kept. None if it has no such thing, if a hook would have to unpack it, or if it is gone."""
    try:
        packed = getattr(node, f"_raw_saved_{name}", None)
        value = None if packed is not None and _may_have_hook(node, packed) else getattr(node, f"_saved_{name}", None)
    except RuntimeError as error:  # It was changed in place, or freed. The job's own pass will say so.
        raise_if_from_signal_handler(error)
        return None
    return value - (1 << 64) if type(value) is int and value >> 63 > 0 else value  # Integers come unsigned.


def unusable_saved(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    """Why each of a node's saved tensors can no longer be used, with the tensor if it is still there."""
    for raw in (name for name in dir(node) if name.startswith("_raw_saved_")):
        first = None
        try:
            packed = getattr(node, raw)
            first = next(iter(packed), None) if type(packed) is tuple else packed
            if first is not None and not _may_have_hook(node, first):
                getattr(node, "saved_tensors" if custom_function(node) else raw.removeprefix("_raw"))
        except RuntimeError as error:
            yield str(error), getattr(first, "data", None)


def custom_function(node: Node) -> type | None:
    """The `autograd.Function` that made this node."""
    return getattr(node, "_forward_cls", None)


@cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of the arguments that a dispatcher op changes."""
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        # Batch norm's schema does not admit that it updates its running statistics.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    )


def aten_op(name: str, overload: str) -> Any:
    """The op of that name and overload, or None."""
    if not (name.isidentifier() and overload.isidentifier()):
        return None
    packet = getattr(torch.ops.aten, name, None)
    is_known = isinstance(packet, torch._ops.OpOverloadPacket) and overload in packet.overloads()
    return getattr(packet, overload) if is_known else None


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


# Optimizers and scalers

_optimizers = sys.modules["torch.optim.optimizer"]


def has_other_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Beside our one global hook."""
    return bool(optimizer._optimizer_step_pre_hooks) or len(_optimizers._global_optimizer_pre_hooks) > 1


def only_makes_state(step: FrameType) -> bool:
    """DeepSpeed and torch's distributed checkpoints step on zero gradients to have an optimizer make its state."""
    callers = (frame for frame, _ in islice(traceback.walk_stack(step), 4))
    return any(each.f_code.co_name in ("initialize_optimizer_states", "_init_optim_state") for each in callers)


def run_post_hook_last(handle: Any) -> None:
    _optimizers._global_optimizer_post_hooks.move_to_end(handle.id)


def applies_any_gradient(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step is torch's own, which neither skips nor mends, and no hook may mend the weights after it."""
    has_post_hooks = optimizer._optimizer_step_post_hooks or len(_optimizers._global_optimizer_post_hooks) > 1
    return not has_post_hooks and type(optimizer).step.__module__.startswith("torch.optim.")


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The scale as a tensor; `get_scale` would wait for the device."""
    return scaler._scale


# `torch.save` opens its file with this function of `torch.serialization`.
OPEN_ZIP_WRITER = "_open_zipfile_writer"


# Loaders

LoaderIterator = dataloader._BaseDataLoaderIter
WORKER_START = "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers"
WORKER_ERROR = "torch._utils:ExceptionWrapper.__init__"


def task_being_sent(iterator: Any) -> int:
    """The number under which the indices now being drawn will come back as a batch."""
    return int(getattr(iterator, "_send_idx", 0))


def task_just_received(iterator: Any) -> int | None:
    """None when workers may deliver out of order."""
    if not getattr(iterator, "_in_order", True):
        return None
    return int(getattr(iterator, "_rcvd_idx", 1)) - 1


def loader_of(iterator: Any) -> tuple[Any, Callable[..., Any], bool, int]:
    """An iterator's dataset, collate function, whether it makes batches itself, and its number of workers."""
    return iterator._dataset, iterator._collate_fn, iterator._auto_collation, iterator._num_workers


FETCHER_FILE, LOADER_FILE = "torch/utils/data/_utils/fetch.py", "torch/utils/data/dataloader.py"


def fetch_in_progress(variables: dict[str, Any]) -> tuple[Any, list[Any] | None, Any]:
    """From the variables of a fetcher's `fetch`: the dataset, the indices if it has any, and the samples so far."""
    fetcher, asked = variables.get("self"), variables.get("possibly_batched_index")
    if type(fetcher).__name__ != "_MapDatasetFetcher" or fetcher is None:
        return None, None, variables.get("data")
    indices = list(asked) if fetcher.auto_collation and isinstance(asked, list | tuple) else [asked]
    return fetcher.dataset, indices, variables.get("data") if fetcher.auto_collation else None


def worker_pids(iterator: Any) -> list[int]:
    """The one that owes the next batch is first."""
    workers = list(getattr(iterator, "_workers", ()))
    owing = (
        (iterator._task_info.get(iterator._rcvd_idx) or (0,))[0] if workers and hasattr(iterator, "_task_info") else 0
    )
    return [worker.pid for worker in (*workers[owing:], *workers[:owing])]


def samples_asked_of(sampler: object) -> Any:
    """What a `RandomSampler` was given as `num_samples`. Its property would ask the dataset for its length."""
    return vars(sampler).get("_num_samples") if isinstance(sampler, torch.utils.data.RandomSampler) else None


# Processes


def is_loader_worker(target: object) -> bool:
    """Whether a `multiprocessing.Process` with this target is one. torchdata's loaders name theirs alike."""
    return getattr(target, "__name__", None) == "_worker_loop"


def spawn_index(target: object, arguments: tuple[Any, ...]) -> int | None:
    """The index that `torch.multiprocessing.spawn` gives to the process with this target."""
    is_spawned = target is not None and target is getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    return int(arguments[1]) if is_spawned else None


# Ranks

DISTRIBUTED_MODULES = ("torch.distributed", "torch._ops.c10d", "torch._ops._c10d", "torch._ops.fsdp")
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "mixed_precision_hooks", "optimizer_overlap_hooks")


def default_store() -> tuple[Any, bool]:
    """The default group's store, and whether it still answers once rank 0 has exited."""
    store = inner = torch.distributed.distributed_c10d._get_default_store()
    while isinstance(inner, torch._C._distributed_c10d.PrefixStore):
        inner = inner.underlying_store
    agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return store, agent_serves or isinstance(inner, torch._C._distributed_c10d.FileStore)


def collective_timeout() -> float | None:
    """The seconds after which a collective of the default group fails, where its backend tells."""
    try:
        group: Any = torch.distributed.group.WORLD
        return float(min(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types))
    except (AttributeError, RuntimeError, ValueError):
        return None


def flight_records() -> list[dict[str, Any]]:
    """The latest collectives of this rank, oldest first, as torch's flight recorder has them. It asks no other rank."""
    entries: list[dict[str, Any]] = []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if (dump := getattr(torch._C._distributed_c10d, name, None)) is not None:
            entries += json.loads(dump(True, False)).get("entries", [])
    return entries


def after_gradients(callback: Callable[[], Any]) -> None:
    """Within a backward pass: calls it once all is computed, and before DDP waits for the other ranks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keeps_replicas_equal(wrapper: Any) -> bool:
    """False for DDP under local SGD of any kind, and with uneven inputs, where ranks count steps differently."""
    hooks = [getattr(getattr(hook, "func", hook), "__module__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    return not wrapper._join_config.enable and all(name.endswith(_AVERAGING_HOOKS) for name in hooks)


def was_synchronised(wrapper: Any) -> bool:
    """Whether DDP's latest forward pass was outside `no_sync`."""
    return bool(wrapper.require_forward_param_sync)


def is_dtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, imported("torch.distributed.tensor", "DTensor"))


def mesh_ranks(dtensor: Any) -> list[int]:
    with hidden():
        return list(dtensor.device_mesh.mesh.flatten().tolist())


def sharded_bytes(dtensor: Any) -> int:
    """On all of its ranks together."""
    return int(dtensor.numel() * dtensor.itemsize * _copies(dtensor))


def shares_of_whole(parameters: list[Any]) -> list[float] | None:
    """For each, one over the number of ranks that hold the same values. None unless some are sharded."""
    if any(vars(each).get("_is_flat_param") or vars(each).get("_fsdp_flattened") for each in parameters[:1]):
        return [1.0] * len(parameters)
    meshes = [each.device_mesh for each in parameters if type(each) is not nn.Parameter and is_dtensor(each)]
    if not meshes:
        return None
    return [1 / (_copies(each) if is_dtensor(each) else meshes[0].size()) for each in parameters]


def _copies(dtensor: Any) -> int:
    mesh = dtensor.device_mesh
    return math.prod(mesh.size(dim) for dim, placement in enumerate(dtensor.placements) if placement.is_replicate())


def shard_offset(dtensor: Any) -> list[int]:
    """Where this rank's shard starts within the whole. Asks no other rank."""
    locate = sys.modules["torch.distributed.tensor._utils"].compute_local_shape_and_global_offset
    with hidden():
        return [int(start) for start in locate(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1]]


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, imported("torch.distributed.fsdp", "FullyShardedDataParallel"))


def gathers_weights(fsdp1: Any) -> bool:
    return fsdp1._handle is not None


def _fsdp_state(module: nn.Module) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]


def class_name(module: nn.Module) -> str:
    """`fully_shard` gives a module a new class, whose last base is the user's."""
    kind = type(module)
    is_made = kind.__module__.startswith("torch.distributed") and hasattr(kind, "_get_fsdp_state")
    return (kind.__bases__[-1] if is_made else kind).__name__


def fsdp_ranks(root: nn.Module | None) -> list[int]:
    """The ranks among which `fully_shard` averages this model's gradients; none if it does not."""
    for state in filter(None, map(_fsdp_state, () if root is None else root.modules())):
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            with hidden():
                return list(group.mesh_info.mesh.mesh.flatten().tolist())
    return []


def fsdp_compute_dtypes(root: nn.Module | None) -> dict[int, torch.dtype]:
    """What mixed precision casts each parameter to, by its `id`. The innermost `fully_shard` decides."""
    dtypes: dict[int, torch.dtype] = {}
    for module in () if root is None else root.modules():
        if (state := _fsdp_state(module)) is not None:
            floating = (parameter for parameter in module.parameters() if parameter.is_floating_point())
            dtypes |= {id(parameter): state._mp_policy.param_dtype or parameter.dtype for parameter in floating}
    return dtypes


def is_parallelism_hook(hook: object) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("torch.distributed.", "deepspeed."))


def casts_of_hook(module: nn.Module, table: str, hook: object) -> Callable[..., Any] | None:
    """What is left of a parallelism hook without its communication: FSDP's mixed precision."""
    state = _fsdp_state(module)
    if state is None or ".fsdp." not in getattr(hook, "__module__", ""):
        return None
    policy = state._mp_policy

    def cast(values: Any, dtype: torch.dtype | None) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return values if dtype is None else torch.utils._pytree.tree_map_only(Tensor, convert, values)

    if table == "_forward_pre_hooks":
        return lambda _, args, kwargs: cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)
    return lambda _, args, output: cast(output, policy.output_dtype)
