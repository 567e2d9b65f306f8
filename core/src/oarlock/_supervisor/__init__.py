"""Runs replicas as processes that outlive the controller, each under a supervisor."""
