"""Tests the conversion of Python's objects to Brine's values."""

import collections
import datetime
import enum
import sys
import unittest

from brine_worker import values


class Level(enum.IntEnum):
    HIGH = 3


class Conversion(unittest.TestCase):
    def test_containers_and_scalars_become_data(self):
        cases = [
            ((1, {"b", "a"}, frozenset([2, "x"])), [1, ["a", "b"], ["x", 2]]),
            (collections.OrderedDict(b=1, a=Level.HIGH), {"b": 1, "a": 3}),
            ((n * n for n in range(3)), [0, 1, 4]),
            ({"k": 1}.items(), [["k", 1]]),
            ([b"text", b"\xff", "name\udcff"], ["text", b"\xff", b"name\xff"]),
            ({datetime.date(2020, 1, 2): datetime.time(3, 4)}, {"2020-01-02": "03:04:00"}),
            ({None: 1, 2: -float("inf"), 0.5: 10**30}, {None: 1, 2: -float("inf"), 0.5: 10**30}),
        ]
        for given, expected in cases:
            self.assertEqual(values.decode(bytes(values.encode(given))), expected)

    def test_anything_else_is_refused_with_its_place(self):
        cycle = {"a": []}
        cycle["a"].append(cycle)
        deep = []
        for _ in range(values.MAX_DEPTH):
            deep = [deep]
        values.encode(deep[0])
        cases = [
            ({"a": [1, object()]}, "at ['a'][1] is of the type object"),
            ([sys.stdin], "at [0] is of the type"),
            (cycle, "at ['a'][0] contains itself"),
            ({"a": {(1, 2): 3}}, "at ['a'] has a key of the type tuple"),
            ({1: "a", "1": "b"}, 'two keys that are both written "1"'),
            (["\ud800"], "at [0] is text with a lone surrogate"),
            (deep, "deeper than 64 levels"),
            (("x" * 2**20 for _ in iter(int, 1)), "exceeds the limit of 64 MiB"),
        ]
        for given, expected in cases:
            with self.assertRaises(values.NotData) as caught:
                values.encode(given)
            self.assertIn(expected, str(caught.exception))
