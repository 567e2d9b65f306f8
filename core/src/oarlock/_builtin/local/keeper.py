"""The launcher's entry point. Running drivers start it by this name, so it stays."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oarlock._builtin.local.supervisor.forking import main as main
else:
    from supervisor.forking import main as main  # importing `oarlock` would cost every replica
