"""A training debugger for PyTorch."""

TYPE_CHECKING = False  # Spares the import of `typing`.
if TYPE_CHECKING:
    from traindbg.conditions.registry import register_condition
    from traindbg.launch.watch import watch

__all__ = ["register_condition", "watch"]


def __getattr__(name: str) -> object:
    # Late, because every command imports this package first, and most start no job.
    if name == "watch":
        from traindbg.launch.watch import watch

        return watch
    if name == "register_condition":
        from traindbg.conditions.registry import register_condition

        return register_condition
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
