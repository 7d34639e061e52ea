"""Writes a rerun as a script that needs only torch and safetensors. No text of the run folder becomes code."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from traindbg.adapters.torch.replay.saved.allowed_ops import allowed_op
from traindbg.adapters.torch.replay.saved.rerun import Rerun, changes_its_input, draws_from
from traindbg.adapters.torch.replay.saved.unpacking import SavedDevice, SavedTensor
from traindbg.core.errors import TraindbgError
from traindbg.store.files import reason_of, whole_file

_HEADER = '"""Written by `traindbg replay`: one op, on the inputs that it failed on."""\n'
_SUFFIX = ".inputs.safetensors"


def write_script(rerun: Rerun, path: Path) -> Path:
    """Returns the path of the tensors, which go beside it."""
    writer = _Writer(rerun)
    text = writer.text()
    try:
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(_HEADER.encode())):
            raise TraindbgError(f"{path} exists, and is no script of an earlier replay. Choose another name.")
        inputs = path.with_suffix(_SUFFIX)
        with whole_file(path) as script, whole_file(inputs) as tensors:
            script.write_text(text, "utf-8")
            save_file(writer.tensors, tensors)
    except (OSError, SafetensorError) as error:
        raise TraindbgError(f"Cannot write {path}: {reason_of(error)}.") from error
    return inputs


class _Writer:
    """Builds the script's text, and collects the tensors that it reads."""

    def __init__(self, rerun: Rerun) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._call, self._device = rerun.call, rerun.device
        self._lines: list[str] = []
        self._leaves: list[str] = []

    def text(self) -> str:
        call = self._call
        # The op has run, so its name is torch's own, and so are its keywords.
        arguments = [*map(self._code, call.args), *(self._keyword(*item) for item in call.kwargs.items())]
        seeds = [self._tensor(f"gradient{n}", given) if given else None for n, given in enumerate(call.gradients or ())]
        if (state := draws_from(call, self._device)) is not None:
            self.tensors["random_state"] = state
            self._lines.append(f'torch{".cuda" * (self._device == "cuda")}.set_rng_state(saved["random_state"])')
        self._lines.append(f"results = torch.ops.{allowed_op(call.op)}({', '.join(arguments)})")
        self._lines.append("results = results if isinstance(results, tuple) else [results]")
        if call.gradients is not None:
            roots = ", ".join(f"results[{n}]" for n, seed in enumerate(seeds) if seed)
            lists = f"[{roots}], [{', '.join(self._leaves)}], [{', '.join(filter(None, seeds))}]"
            if len(seeds) > 1:
                self._lines.append("results = [result for result in results if result.requires_grad]")
            self._lines.append(f"results = torch.autograd.grad({lists}, materialize_grads=True)")
        return "\n".join(
            [
                _HEADER,
                "from pathlib import Path\n",
                "import torch",
                "from safetensors.torch import load_file\n",
                f'saved = load_file(Path(__file__).with_suffix("{_SUFFIX}"))',
                *self._lines,
                "for result in results:",
                '    print(f"{result.isnan().sum()} nan and {result.isinf().sum()} inf among {result.numel()}")\n',
            ]
        )

    def _keyword(self, name: str, value: Any) -> str:
        return f"{name}={self._code(value)}" if name != "from" else f"**{{'from': {self._code(value)}}}"

    def _code(self, value: Any) -> str:
        if isinstance(value, SavedTensor):
            name = self._tensor(f"input{len(self.tensors)}", value)
            return f"{name}.clone()" if name in self._leaves and changes_its_input(self._call) else name
        if isinstance(value, list):
            return f"[{', '.join(map(self._code, value))}]"
        if isinstance(value, SavedDevice):
            return f"torch.device({self._device if value.type == self._device else 'cpu'!r})"
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return f"{type(value).__name__}({str(value)!r})"
        return repr(value)

    def _tensor(self, name: str, saved: SavedTensor) -> str:
        values, code = saved.distinct.contiguous(), f'saved["{name}"]'
        self.tensors[name] = torch.view_as_real(values) if values.is_complex() else values
        if values.is_complex():
            code = f"torch.view_as_complex({code})"
        if saved.device == self._device != "cpu":
            code += f".to({self._device!r})"
        steps = zip(values.shape, values.stride(), saved.strides, strict=True)
        if any(length > 1 and now != then for length, now, then in steps):
            code = f"(dense := {code}).new_empty_strided({list(values.shape)}, {list(saved.strides)}).copy_(dense)"
        if values.shape != saved.values.shape:
            code += f".expand({list(saved.values.shape)})"
        if saved.requires_grad and self._call.gradients is not None:
            code += ".requires_grad_()"
            self._leaves.append(name)
        self._lines.append(f"{name} = {code}")
        return name
