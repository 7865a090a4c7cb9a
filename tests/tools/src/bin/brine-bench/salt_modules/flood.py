"""Sends events to Salt's master in batches, over one channel that is already signed on."""

import time
from typing import Any

import salt.channel.client

# Salt's loader sets this.
__opts__: dict[str, Any]


def send(tag: str, batches: int, batch: int) -> float:
    """Returns the seconds until the master has answered the last batch."""
    with salt.channel.client.ReqChannel.factory(__opts__) as channel:

        def post(numbers: range) -> None:
            data = ({"number": n, "app": "shop", "version": "1.4.2"} for n in numbers)
            events = [{"tag": tag, "data": one} for one in data]
            channel.send({"cmd": "_minion_event", "id": __opts__["id"], "events": events})

        post(range(0))
        began = time.monotonic()
        for first in range(0, batches * batch, batch):
            post(range(first, first + batch))
        return time.monotonic() - began
