"""Headrace's library: dataset discovery, validation, tokenizers and the input pipeline.

The names in `__init__.pyi` are the public API. They load on first use, so that reading records
imports neither JAX nor TensorFlow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
