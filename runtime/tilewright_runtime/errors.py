"""Every error that the compiler and the runtime raise."""


class Error(Exception):
    """The base of all Tilewright errors."""


class UsageError(Error):
    """A request that cannot be right: an unknown option, a bad SPEC, a missing file or name."""


class ArgumentError(UsageError):
    """The arguments of a call do not fit the program's signature."""


class CompileError(Error):
    """The model cannot be compiled."""


class LoadError(Error):
    """A file is not a program that this runtime can run on this machine."""


class RunError(Error):
    """A call failed while it ran."""
