"""Refusal of the peers' options that seqfuse does not have."""


def not_built(name: str, value: object, supported: object) -> NotImplementedError:
    """The error for an option that was given as `value`, when only `supported` works."""
    given = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    return NotImplementedError(f"{name}: got {given}, expected {supported}; seqfuse does not have this option yet")
