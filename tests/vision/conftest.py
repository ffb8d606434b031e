"""These tests run in the environment of `make test-vision`, which has a working torchvision."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class NoOperators(ModuleType):
    """mmseg imports mmcv's compiled operators, which mmcv-lite lacks and no ViT uses."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


sys.modules["mmcv._ext"] = NoOperators("mmcv._ext")
sys.modules["mmcv._ext"].__spec__ = ModuleSpec("mmcv._ext", None)
