"""Every function of torch and its trainers that traindbg wraps. The wrappers only measure, tape and emit events."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.hooks.backward_passes import BackwardPasses
from traindbg.adapters.torch.hooks.loaders import SAMPLES, Loaders
from traindbg.adapters.torch.hooks.module_calls import ModuleCalls
from traindbg.adapters.torch.hooks.opaque_calls import OpaqueCalls
from traindbg.adapters.torch.hooks.optimizers import Optimizers
from traindbg.adapters.torch.hooks.outside_ops import OutsideOps
from traindbg.adapters.torch.hooks.training_state import state_patches
from traindbg.adapters.torch.job import TAPE, TorchJob
from traindbg.core.patching import Patch, Wrap
from traindbg.core.records import Gap
from traindbg.runtime.events import Event
from traindbg.runtime.job_events import RANKS
from traindbg.runtime.lineage.recorder import LINEAGE

_SCALING, _CLIPPING, _DEEPSPEED = "the loss scale", "the clipping of gradients", "DeepSpeed's updates"
_SCALERS = ("torch.amp:GradScaler", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler")
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
# The last three don't call the first one's `__init__`.
_SCHEDULERS = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")


def patches(job: TorchJob, outside_ops: OutsideOps) -> Iterator[Patch]:
    events, unwatched = job.torch_events, job.scope.unwatched
    passes, optimizers, opaque = BackwardPasses(job), Optimizers(job), OpaqueCalls(job)
    loaders, graphs = Loaders(job), _CudaGraphs(job)

    def emits(event: Event[...], *, with_result: bool = False) -> Wrap:
        return partial(_emitting, job, event, with_result)

    yield Patch("torch.nn:Module.__call__", ModuleCalls(job).wrap, None)
    yield Patch(f"torch.autograd:{internals.RUN_BACKWARD}", passes.wrap_backward, None)
    yield Patch("torch.optim:Optimizer.__init__", optimizers.wrap_init, None)
    yield Patch("torch.autograd.function:_SingleLevelFunction.apply", opaque.wrap_apply, TAPE)
    yield Patch("torch:compile", opaque.wrap_compile, TAPE)
    yield Patch("torch.utils:swap_tensors", outside_ops.wrap_swap, TAPE)
    # These would reach the mode by slow paths on every step, only to be ignored.
    yield Patch("torch:Tensor.backward", unwatched, "some speed")
    for method in ("__enter__", "__exit__"):
        yield Patch(
            f"torch:autograd.profiler.record_function.{method}", partial(unwatched, may_warn=False), "some speed"
        )
    for target in ("torch.optim:Optimizer", "torch.nn:Module"):
        yield Patch(f"{target}.zero_grad", optimizers.wrap_zero_grad, "the clearing of gradients")
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        # Within its decorator, so that it stays itself for pickle, and for a job that imported it by name.
        yield Patch(f"torch.nn.utils:{name}.func.cell_contents", optimizers.wrap_clip, _CLIPPING)
    yield Patch(f"{_SCALERS[0]}.step", optimizers.wrap_scaler_step, _SCALING)
    for scaler in _SCALERS:
        yield Patch(f"{scaler}.scale", passes.wrap_scale, _SCALING)
        yield Patch(f"{scaler}.unscale_", optimizers.wrap_unscale, _SCALING)
        yield Patch(f"{scaler}.update", unwatched, _SCALING)
    yield Patch(f"{_LOADER}._next_index", loaders.wrap_draw, SAMPLES)
    yield Patch(f"{_LOADER}.__next__", loaders.wrap_next, SAMPLES)
    yield Patch("torch.utils.data:DataLoader.__iter__", emits(events.loader_iterated, with_result=True), LINEAGE)
    for name in _SCHEDULERS:
        yield Patch(f"torch.optim.lr_scheduler:{name}.__init__", emits(events.scheduler_made), LINEAGE)
    for name in ("_open_file_like", internals.OPEN_ZIP_WRITER):
        # Within `torch.save` and `torch.load`, which must stay themselves: jobs pickle them for their workers.
        yield Patch(f"torch.serialization:{name}", partial(_wrap_opener, job), "the list of checkpoints")
    yield from state_patches(job)
    yield Patch("torch.nn.parallel:DistributedDataParallel.__init__", emits(events.ddp_made), RANKS)
    # `init_process_group` and `destroy_process_group` both call this one.
    yield Patch("torch.distributed.distributed_c10d:_update_default_pg", emits(events.process_group_changed), RANKS)
    yield Patch("torch.cuda:CUDAGraph.capture_begin", graphs.wrap_begin, "CUDA graphs")
    yield Patch("torch.cuda:CUDAGraph.capture_end", graphs.wrap_end, "CUDA graphs")
    yield Patch("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", optimizers.wrap_engine, _DEEPSPEED)
    yield Patch("deepspeed.runtime.base_optimizer:ZeROOptimizer.scale_if_loss", passes.wrap_engine_scale, _DEEPSPEED)
    yield Patch("megatron.core.pipeline_parallel.schedules:custom_backward", passes.wrap_stage, "Megatron's pipeline")


def _emitting(job: TorchJob, event: Event[...], with_result: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    """Emits the first argument, and perhaps the result, once the original has returned."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not (is_dynamo_compiling() or job.scope.closed or os.getpid() != job.pid):
            event.emit(*args[:1], *[result] * with_result)
        return result

    return internals.never_compiled(call, nor_its_callees=False)


def _wrap_opener(job: TorchJob, original: Callable[..., Any]) -> Callable[..., Any]:
    def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        action = "loaded" if "rb" in (*args, *kwargs.values()) else "saved"
        return _ThenEmit(
            original(file, *args, **kwargs), partial(job.torch_events.checkpoint_opened.emit, action, file)
        )

    return open_file


class _ThenEmit:
    """Stands in for a context manager, and emits once its block has succeeded."""

    def __init__(self, inner: AbstractContextManager[Any], emit: Callable[[], object]) -> None:
        self._inner, self._emit = inner, emit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> Any:
        return self._inner.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        swallowed = self._inner.__exit__(*error)
        if error[0] is None:
            self._emit()
        return swallowed


class _CudaGraphs:
    """Keeps every hook out of a capture, where a wait would break it and a launch would become a part of it."""

    def __init__(self, job: TorchJob) -> None:
        self._job, self._capturing = job, ExitStack()

    def wrap_begin(self, original: Callable[..., Any]) -> Callable[..., Any]:
        job, scope = self._job, self._job.scope

        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            # Compiled code is watched at its boundary, whether or not it uses graphs inside.
            if scope.is_ours() and not scope.in_compiled_code:
                reason = "What a captured graph runs is not watched, then or when it is replayed"
                job.recorder.add_gap(Gap("CUDA graphs", job.clock.step, reason))
                self._capturing.enter_context(scope.muted())
            return result

        return capture_begin

    def wrap_end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            with self._capturing:
                return original(*args, **kwargs)

        return capture_end
