"""The plugins that ship with the core. They register through entry points, like any other."""
