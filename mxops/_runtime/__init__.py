"""Everything that joins the operators to the MXNet in this process."""

from mxops._runtime.environment import import_host

import_host()

# The compiled bridge can be loaded only once MXNet's library is.
from mxops._core import registry  # noqa: E402
from mxops._runtime import backend, bridge, frontend, host_patch, lifecycle  # noqa: E402

backend.configure()
bridge.connect(frontend)
registry.listeners.append(frontend.register)
host_patch.install()
lifecycle.install()
