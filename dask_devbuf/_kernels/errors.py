"""The one way in which the compiler says no."""


class CannotFuse(TypeError):
    """There is no kernel for this. The message is the reason that the report counts."""


class CannotFuseNow(CannotFuse):
    """For a reason that may pass, so that the next task should try again."""
