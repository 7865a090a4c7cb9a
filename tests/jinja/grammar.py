"""Makes random texts from the rules in grammar.txt."""

import random
import re
from pathlib import Path

NAME = re.compile(r"@([A-Za-z]+);?")
FIXED = {"nl": "\n", "sp": " ", "no": ""}
WRONG_TYPE_CHANCE = 0.02
BARE_CHANCE = 0.08


class Grammar:
    def __init__(self) -> None:
        self.rules: dict[str, list[str]] = {}
        for line in Path(__file__).with_name("grammar.txt").read_text("utf-8").splitlines():
            if line and not line.startswith("#"):
                kind, text = line.split(": ", 1)
                self.rules.setdefault(kind, []).append(text)
        # For each kind, how many levels its simplest text needs.
        self.depths = dict.fromkeys(FIXED, 0) | dict.fromkeys(self.rules, 99)
        for _ in range(10):
            for kind, texts in self.rules.items():
                self.depths[kind] = min(map(self.depth_of, texts))

    def depth_of(self, text: str) -> int:
        return 1 + max((self.depths[kind] for kind in NAME.findall(text)), default=0)

    def expand(self, kind: str, depth: int, chance: random.Random) -> str:
        if kind in FIXED:
            return FIXED[kind]
        is_expression = kind.islower()
        if is_expression and chance.random() < WRONG_TYPE_CHANCE:
            kind = "value"
        depth = max(depth, self.depths[kind])
        rule = chance.choice([text for text in self.rules[kind] if self.depth_of(text) <= depth])
        text = NAME.sub(lambda name: self.expand(name[1], depth - 1, chance), rule)
        return f"({text})" if is_expression and chance.random() > BARE_CHANCE else text
