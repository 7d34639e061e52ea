"""Finds a torch job's models, modules and parameters."""

import weakref
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.runtime.events import Event
from traindbg.runtime.frames import Author, Site, assignment_of, author_of, variables_of
from traindbg.runtime.instances import instances_of
from traindbg.runtime.models import Model, Models, ModuleInfo, Weight

_OWNER_FRAMES = 3
_ACTIVATIONS = frozenset(
    "CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish PReLU ReLU ReLU6 RReLU SELU "
    "Sigmoid SiLU Softmax Softplus Tanh".split()
)
_FREE_SEARCHES = 4
_LONGEST_SEARCHED = 1024


class Holder(NamedTuple):
    """Where another model keeps this one in a plain list or dictionary, which torch does not look into."""

    model: str
    path: str  # Such as `encoder.layers.0`.
    site: Site | None  # The line that made the container.


class TorchModels(Models):
    """Adds a model when one of its modules is first called, or an optimizer holds a parameter that no call showed."""

    def __init__(self, module_found: Event[[ModuleInfo]]) -> None:
        super().__init__()
        self.holders: weakref.WeakKeyDictionary[Model, Holder] = weakref.WeakKeyDictionary()
        self._module_found = module_found
        self._searches = 0
        self._described: set[tuple[str, str, type]] = set()

    def called_from_outside(self, module: nn.Module, caller: FrameType | None) -> ModuleInfo:
        """A module that a model's own method calls, as in `model.encode(x)`, stays a part of that model."""
        member = self.member(module)
        if member is None:
            self._add(_owner(module, caller) or module)
            member = self._members[id(module)]
        return member

    def called_within(self, model: Model, module: nn.Module) -> ModuleInfo | None:
        """For a module that is not among the model's members: one added since, or one made on the fly."""
        model.unknown_calls += 1
        if model.unknown_calls & (model.unknown_calls - 1) == 0:
            self.rescan(model)
        member = model.members.get(id(module))
        if member is not None and member.module() is module:
            model.unknown_calls = 0
            return member
        has_weights = bool(vars(module).get(internals.PARAMETERS))
        if has_weights and self.member(module) is None:
            self._add(*_unregistered(model, module))
        return self.member(module)

    def find_owners(self, parameters: list[Tensor]) -> None:
        """Looks for the models of parameters that no call has revealed, as when compiled code hides them.

        That reads every object of the process. So it is done ever more rarely while it finds nothing, as in a job
        that makes a new tensor and its optimizer for each batch.
        """
        if not any(isinstance(each, nn.Parameter) for each in parameters):
            return
        self._searches += 1
        if self._searches > _FREE_SEARCHES and self._searches & (self._searches - 1):
            return
        self._search(parameters)
        if any(map(self.weight, parameters)):
            self._searches = 0

    def _search(self, parameters: list[Tensor]) -> None:
        for model in self:
            self.rescan(model)
        missing = {id(parameter) for parameter in parameters if self.weight(parameter) is None}
        modules = (
            [module for module in instances_of(nn.Module) if internals.CHILDREN in vars(module)] if missing else []
        )
        children = {id(child) for module in modules for child in module.children()}
        roots = [(root, {id(each) for each in root.parameters()}) for root in modules if id(root) not in children]
        # Dynamo's graphs hold the model's parameters too.
        for root, held in sorted(roots, key=lambda pair: ("GraphModule" in type(pair[0]).__name__, -len(pair[1]))):
            if missing & held:
                missing -= held
                self._add(root)

    def of_module(self, module: nn.Module) -> tuple[str, str] | None:
        member = self.member(module)
        return None if member is None else (member.model.name, member.path)

    def of_parameter(self, parameter: Tensor) -> str | None:
        weight = self.weight(parameter)
        return None if weight is None else weight.name.name

    def tied_weights(self, member: ModuleInfo) -> dict[str, str]:
        """The names of a module's parameters that its model knows by another, each with that one."""
        module, tied = member.module(), {}
        for key, parameter in () if module is None else vars(module).get(internals.PARAMETERS, {}).items():
            name, weight = f"{member.path}.{key}".lstrip("."), self.weight(parameter)
            if weight is not None and weight.name.model == member.model.name and weight.name.module != member.path:
                tied[name] = weight.name.name
        return tied

    def rescan(self, model: Model) -> None:
        root = model.root()
        known = {weight.name: weight.non_finite for weight in model.weights}
        wrappers = [member.module() for member in model.members.values() if not member.path]
        self.empty(model)
        seen: set[int] = set()
        for module in (*wrappers, root):
            if module is not None:
                self._scan(model, module, "", seen)
        for weight in model.weights:
            weight.non_finite = known.get(weight.name)

    def _add(self, module: nn.Module, holder: Holder | None = None) -> None:
        root = internals.unwrapped(module)
        known = self.member(root)
        if known is not None and known.path:  # A part of a known model, compiled or wrapped by itself.
            self._scan(known.model, module, known.path, set(map(id, root.parameters())))
            return
        model = known.model if known else self.add_model(root, internals.class_name(root))
        if holder is not None:
            self.holders[model] = holder
        self._scan(model, module, "", set())
        self.rescan(model)

    def _scan(self, model: Model, module: nn.Module, path: str, seen: set[int]) -> None:
        known = model.members.get(id(module))
        if known is not None and known.module() is module:
            return
        inner = internals.unwrapped(module)
        children = vars(module).get(internals.CHILDREN, {})
        is_compiled = internals.is_compiled(module)
        passes_on = inner is not module or internals.CHECKPOINTED in children
        is_wrapper = passes_on and not is_compiled
        kind = _kind_of(type(module))
        member = ModuleInfo(
            weakref.ref(module), model, path, kind, not children, kind in _ACTIVATIONS, is_compiled, is_wrapper
        )
        self.add_member(member)
        if inner is module and (model.name, path, type(module)) not in self._described:
            self._described.add((model.name, path, type(module)))
            self._module_found.emit(member)
        if isinstance(module, internals.BatchNorm):
            model.norms.append(member)
        for key, parameter in vars(module).get(internals.PARAMETERS, {}).items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                self.add_weight(model, Weight.named(model.name, path, key, module, internals.PARAMETERS))
        for key, child in children.items():
            if isinstance(child, nn.Module):
                self._scan(model, child, path if passes_on else f"{path}.{key}".lstrip("."), seen)


def _kind_of(own: type) -> str:
    name = next(kind for kind in own.__mro__ if kind.__module__.startswith("torch.nn.modules.")).__name__
    return own.__name__ if name == "Module" else name


def _unregistered(model: Model, module: nn.Module) -> tuple[nn.Module, Holder | None]:
    for member in model.members.values():
        for key, value in vars(owner).items() if (owner := member.module()) is not None else ():
            if type(value) in (list, tuple, dict) and not key.startswith("_") and len(value) <= _LONGEST_SEARCHED:
                for position, item in value.items() if type(value) is dict else enumerate(value):
                    inner = internals.modules_of(item) if issubclass(type(item), nn.Module) else ()
                    if any(each is module for each in inner):
                        path = f"{member.path}.{key}.{position}".lstrip(".")
                        return module, Holder(model.name, _path_within(item, module, path), assignment_of(owner, key))
    return module, None


def _path_within(outer: nn.Module, module: nn.Module, prefix: str) -> str:
    return str(next(path for path, each in nn.Module.named_modules(outer, prefix=prefix) if each is module))


def _owner(module: nn.Module, frame: FrameType | None) -> nn.Module | None:
    """The outermost module, among those whose methods are making this call, that contains `module`."""
    owner, searched = None, 0
    while frame is not None and searched < _OWNER_FRAMES:
        code = frame.f_code
        if author_of(code.co_filename) in (Author.USER, Author.LIBRARY):
            searched += 1
            if code.co_argcount and code.co_varnames[0] == "self" and code.co_name != "__init__":
                candidate = variables_of(frame).get("self")
                if isinstance(candidate, nn.Module) and any(each is module for each in internals.modules_of(candidate)):
                    owner = candidate
        frame = frame.f_back
    return owner
