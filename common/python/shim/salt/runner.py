"""Calls runners."""

from brine_worker.clients import RunnerClient

__all__ = ["RunnerClient"]
