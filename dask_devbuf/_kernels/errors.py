"""The errors of the kernel compiler."""


class CannotFuse(TypeError):
    """No kernel can do this work. The message is the reason that the report counts."""


class CannotFuseNow(CannotFuse):
    """The reason may pass, so the refusal is not cached and the next task tries again."""


class InvalidProgram(RuntimeError):
    """A bug in this package built a malformed program."""
