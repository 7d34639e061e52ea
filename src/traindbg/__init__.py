"""A training debugger for PyTorch."""

TYPE_CHECKING = False  # Spares the import of `typing`.
if TYPE_CHECKING:
    from traindbg.launch.watch import watch

__all__ = ["watch"]


def __getattr__(name: str) -> object:
    # Late, because every command imports this package first, and most start no job.
    if name == "watch":
        from traindbg.launch.watch import watch

        return watch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
