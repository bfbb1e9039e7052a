"""Headrace's library: dataset discovery, validation, tokenizers and the input pipeline.

The names in `__init__.pyi` are the public API. They load on first use, so that reading records
imports neither JAX nor TensorFlow.
"""

import os

import lazy_loader

# Otherwise gcsfs uses an experimental client, and Orbax's path library imports TensorFlow to reach a bucket.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
os.environ.setdefault("EPATH_USE_TF", "false")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
