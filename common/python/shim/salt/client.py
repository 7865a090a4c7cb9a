"""Runs jobs from a runner."""

from brine_worker.clients import LocalClient, get_local_client

__all__ = ["LocalClient", "get_local_client"]
