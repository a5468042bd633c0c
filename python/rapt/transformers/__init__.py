"""rapt as an `attn_implementation` of Hugging Face transformers."""

import transformers

__all__ = ["register"]

_OLDEST = (4, 57)


def register() -> None:
    """Enable `attn_implementation="rapt"`. A model that cannot use it then refuses to load."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"transformers is at version {transformers.__version__};"
            f" expected {_OLDEST[0]}.{_OLDEST[1]} or later"
        )
    from . import _attention, _continuous, _loading, _masks  # which older versions could not import

    transformers.AttentionInterface.register(_loading.NAME, _attention.attend)
    transformers.AttentionMaskInterface.register(_loading.NAME, _masks.make_mask)
    _loading.check_models_as_they_load()
    _continuous.admit_to_continuous_batching()
