"""Prints generated templates with what Salt makes of them, one JSON object on each line.

usage: cases.py FIRST_SEED COUNT
"""

import json
import logging
import random
import re
import sys
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import salt.modules.defaults
import salt.modules.grains
import salt.modules.hashutil
import salt.modules.mod_random
import salt.modules.network
import salt.modules.pillar
import salt.modules.slsutil
import salt.utils.dateutils
import salt.utils.network
import salt.utils.templates
import salt.utils.yaml
import yaml
from grammar import Grammar

GRAINS = "{os_family: Debian, major: 12, roles: [db, web], ports: {443: tls, 80: web}}"
PILLAR = """
app: {users: [b, a], limits: {files: 9}}
rules: {100: deny, 5: office, 20: vpn}
bays: [{7: tape}, {8: disk}]
token: 56713727820156410577229101238628035242
"""

# Each file, with its kind in the grammar.
FILES = {"t": "Main", "part": "Part", "library": "Library", "data": "Data", "parent": "Parent"}

# Salt's errors for what Brine accepts on purpose. docs/guide/templates.md lists these.
ACCEPTED = re.compile(
    r"not supported between instances of '(list' and 'tuple|tuple' and 'list)'"
    r"|object of type '(generator|zip|\w+iterator)' has no len"
    r"|'(generator|zip|\w+iterator|set)' object is not reversible"
    r"|Object of type (dict_\w+|range|set|generator) is not JSON serializable"
    r"|expected str, bytes, or bytearray|a string or stream input is required"
    r"|name '(inf|nan)' is not defined|Reference cycle detected"
)


def render(directory: Path, source: str) -> str:
    grains = salt.utils.yaml.safe_load(GRAINS)
    loader = salt.utils.yaml.SaltYamlSafeLoader
    pillar = yaml.load(PILLAR, Loader=lambda text: loader(text, dictclass=OrderedDict))
    functions: dict[str, Any] = {}
    utils = {f"network.{key}": value for key, value in vars(salt.utils.network).items()}
    for name in ["defaults", "grains", "hashutil", "mod_random", "network", "pillar", "slsutil"]:
        module = vars(getattr(salt.modules, name))
        module.update(__grains__=grains, __pillar__=pillar, __opts__={}, __utils__=utils)
        prefix = name.removeprefix("mod_")
        functions.update({f"{prefix}.{key}": value for key, value in module.items()})
    variables = {"grains": grains, "pillar": pillar, "salt": functions, "opts": {}, "saltenv": None}
    salt.utils.secret.mask_pillar.set(False)
    text: str = salt.utils.templates.render_jinja_tmpl(source, variables, str(directory / "t"))
    return text


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    grammar = Grammar()
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(first, first + count):
            chance = random.Random(seed)
            depth = chance.randint(4, 7)
            files = {name: grammar.expand(kind, depth, chance) for name, kind in FILES.items()}
            for name, source in files.items():
                Path(directory, name).write_text(source, "utf-8")
            case = {"seed": seed, "files": files, "grains": GRAINS, "pillar": PILLAR}
            try:
                case["text"] = render(Path(directory), files["t"])
            # Salt's handler raises the TypeError if it cannot find the line of a fault.
            except (salt.exceptions.SaltRenderError, TypeError) as error:
                reason = str(error.__context__)
                case.update(error=reason, may_render=bool(ACCEPTED.search(reason)))
            print(json.dumps(case))


if __name__ == "__main__":
    main()
