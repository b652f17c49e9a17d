"""Python runs this first in each process that a test starts. It shortens the import of MXNet.

pytest's own processes import MXNet as it is.
"""

import functools
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class WithoutOptionalPackages(SourceFileLoader):
    """MXNet imports these if it finds them, for features that mxops does not use."""

    def exec_module(self, module):
        hidden = {"scipy", "sklearn"} - set(sys.modules)
        sys.modules.update(dict.fromkeys(hidden))
        try:
            super().exec_module(module)
        finally:
            for name in hidden:
                del sys.modules[name]


class WithFunctionsOnDemand(SourceFileLoader):
    """MXNet writes and compiles thousands of operators' functions. Each can wait for its call."""

    def exec_module(self, module):
        super().exec_module(module)
        module._init_op_module = on_demand(module._init_op_module)
        module._init_np_op_module = on_demand(module._init_np_op_module)


def on_demand(fill_module):
    def fill(*names, make_op_func=None, **more_names):
        if make_op_func is None:  # Some callers don't name it.
            *names, make_op_func = names
        fill_module(*names, make_op_func=functools.partial(StandIn, make_op_func), **more_names)

    return fill


class StandIn:
    """Until it is called, or its signature is asked for."""

    def __init__(self, make, handle, operator, name):
        self.make, self.__name__ = functools.partial(make, handle, operator, name), name

    @functools.cached_property
    def __wrapped__(self):
        return self.make()

    def __call__(self, /, *arguments, **options):
        return self.__wrapped__(*arguments, **options)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        loader = {"mxnet": WithoutOptionalPackages, "mxnet.base": WithFunctionsOnDemand}.get(name)
        spec = loader and PathFinder.find_spec(name, path)
        if spec:
            spec.loader = loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
