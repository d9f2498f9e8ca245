"""Modules and functions that have moved. An old path gives the very same object as the new one."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "model.adapters": "finetune.adapters",
    "model.base": "finetune.base",
    "model.frozen": "finetune.frozen",
    "model.pretrained": "finetune.pretrained",
    "optim.pruning": "finetune.pruning",
    "run.compare": "commands.compare",
    "run.plot": "commands.plot",
    "run.verify": "commands.verify",
    "text.chats": "finetune.chats",
    "text.conversations": "finetune.conversations",
    "text.packing": "finetune.packing",
    "text.template": "finetune.template",
}
_PATHS = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in MOVED.items()}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        # An import statement returns whatever it finds in sys.modules after this.
        sys.modules[module.__name__] = import_module(_PATHS[module.__name__])


sys.meta_path.append(_OldPaths())


def kept_in_reader1(*names: str, folder: str = "text") -> Callable[[str], Any]:
    """A module's __getattr__, for its released functions that only the folder's reader1.py still needs."""

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return getattr(import_module(f".{folder}.reader1", __package__), name)

    return look_up
