"""What the `restricted` Pod Security level demands. Pods meet `baseline` as they are. Pure."""

from oarlock import Manifest
from oarlock_kubernetes._output_pods import add_scratch

# The image's own user is unknown, and may be root. Most images have a name for this one, which
# programs such as PyTorch look up.
NOBODY = 65534
HOME_DIR = "/oarlock/home"
# A policy engine words its refusal in its own way, but names the same fields.
_SIGNS = ('PodSecurity "restricted', "runAsNonRoot", "allowPrivilegeEscalation", "seccompProfile")


def is_demanded(refusal: str) -> bool:
    return any(sign in refusal for sign in _SIGNS)


def restricted(spec: Manifest) -> Manifest:
    """A copy with all that the user has left unsaid filled in."""
    shared = {"seccompProfile": {"type": "RuntimeDefault"}, **spec.get("securityContext", {})}
    made = {**spec, "securityContext": shared}
    for key in spec.keys() & {"containers", "initContainers"}:
        made[key] = [_restricted(container, shared) for container in spec[key]]
    main = made["containers"][0]
    env = main.get("env", ())
    if chooses_user(spec) and all(variable["name"] != "HOME" for variable in env):
        # The image's is another user's, and caches go there.
        main["env"] = [{"name": "HOME", "value": HOME_DIR}, *env]
        add_scratch(made, main, "oarlock-home", HOME_DIR)
    return made


def chooses_user(spec: Manifest) -> bool:
    """Whether `restricted` would choose the main container's user."""
    given = spec.get("securityContext", {}) | spec["containers"][0].get("securityContext", {})
    return not _names_user(given)


def _names_user(context: Manifest) -> bool:
    """`runAsNonRoot` alone means the image's own."""
    return "runAsUser" in context or "runAsNonRoot" in context


def _restricted(container: Manifest, shared: Manifest) -> Manifest:
    own = container.get("securityContext", {})
    added: Manifest = {"allowPrivilegeEscalation": False}
    if "runAsNonRoot" not in shared:
        added["runAsNonRoot"] = True
    if not _names_user(shared | own):
        added["runAsUser"] = NOBODY
    capabilities = {"drop": ["ALL"], **own.get("capabilities", {})}
    return {**container, "securityContext": {**added, **own, "capabilities": capabilities}}
