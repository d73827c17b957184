"""The two entry points, which vLLM calls in each of its processes."""

import glob
from importlib.metadata import entry_points, version

VLLM_VERSION = "0.36.0"
PORTABLE_PLATFORM = "vllm.platforms.portable.platform.PortablePlatform"


def why_wrong_vllm() -> str | None:
    """A local build of the release, such as +cu129, counts as the release."""
    if (found := version("vllm")).partition("+")[0] == VLLM_VERSION:
        return None
    return f"it needs vLLM {VLLM_VERSION}, and {found} is installed"


def why_inactive() -> str | None:
    """Say why no engine on this machine can be ours, if none can."""
    from vllm.platforms import current_platform

    if reason := why_wrong_vllm():
        return reason
    if current_platform.is_cuda() or getattr(current_platform, "is_portable", False):
        return None
    return f"it has no kernels for {type(current_platform).__name__}"


def register() -> None:
    """Route the drafts that we serve to this package. No model is imported yet."""
    from vllm import envs
    from vllm.config.burst.options import SWITCH, is_enabled
    from vllm.plugins.burst import patching

    is_enabled()  # This refuses a bad value at start-up.
    # vLLM warns about, or refuses, any VLLM_* variable that it does not know.
    envs.environment_variables[SWITCH] = is_enabled
    patching.KEEP_OPTIONS_FROM_STOCK.install()
    if why_inactive() is None:
        from vllm.plugins.burst import patches

        patches.install()


def choose_platform() -> str | None:
    """Offer the portable platform only where vLLM would have none.

    The switch leaves it on, since stock has no other way to run there.
    """
    # With a card and a broken driver, vLLM's error is more use than a slow engine.
    if why_wrong_vllm() or glob.glob("/dev/nvidia[0-9]*"):
        return None
    from vllm.platforms import builtin_platform_plugins

    if any(detect() for detect in builtin_platform_plugins.values()):
        return None
    for plugin in entry_points(group="vllm.platform_plugins"):
        if plugin.module != __name__ and plugin.load()():
            return None
    return PORTABLE_PLATFORM
