"""A custom module that evaluates a table of expressions. Brine and Salt must agree on each."""

import collections
import datetime
import http.server
import importlib
import io
import itertools
import json
import os
import re
import tempfile
import threading
from pathlib import Path

import salt.exceptions
import salt.utils.decorators.path
from salt.utils.decorators import depends

MODULES = """_compat defaults.exitcodes modules.cmdmod modules.file serializers.configparser state
    version utils.validate.net"""
UTILS = """args atomicfile beacons data decorators dictdiffer dictupdate files functools hashutils
    jid network path platform state stringutils systemd user versions"""

TEXTS = ["", " ", "a", "é", "1", "-2", "0.5", "1e3", "0x1f", "True", "no", "'q'", '"q', "a b\n"]
VALUES = [*TEXTS, None, True, False, 0, 3, -1.5, b"a", b"\xff", [], [0, "A"], ("B",), {"K": "V"}]
WORDS = """1 010 1_000 1.0 1e3 0x10 12:30 yes Off null None ~ [1,2] {a:1} a:b -1 #a a#b 2020-01-01
    * @a ! | > --- ... 'a' "1" [a a=1 a==1 1a=2 é.b-c=[x] a= .inf"""
VERSIONS = "1 1.0 1.0.0 1.2 1.10 1.2a 1.2rc1 1.2-3 1.2.post1 1.2.dev1 1.2a1.dev2 1.2+x.1 1!0.1 2:1"
TREES = [
    {},
    {"a": 1, "b": {"c": [1, 2], "d": {"e": "x"}}, "f": None},
    {"a": 2, "b": {"c": [2, 3], "d": {"e": "x", "g": {"h": 1}}}, "i": {"j": {"k": 1}}},
    {"a": {"z": {"y": 1}}, "b": {"c": {"k": 1}}, "f": "s"},
    {"a": [{"k": 1}, {2: "two"}, "s"], 1: "one", "b": {"d": {}}},
]
DOCUMENTS = [
    {"b": [1, {"c": None}], "a": {"y": 1.5, "x": "é"}, "t": ("yes", "010", "", "a: b", "l\nm\n")},
    collections.OrderedDict(z=1, a=[[], {}]),
    {2: "word " * 30, 1: [True]},
    [],
]
ADDRESSES = ["10.1.2.3", "10.0.0.0/8", "10.1.2.3/8", "10.1.2.3/0", "::1", "fd00::/8", "x", "1.2.3"]

# Each line is evaluated for every combination of the variables that it uses.
VARIABLES = {
    "TEXT": TEXTS,
    "VALUE": VALUES,
    "WORD": [*WORDS.split(), "{a: 1}", "a: 1", "- a", "1 # c", "a\nb", " 1", ""],
    "V1": VERSIONS.split(),
    "V2": VERSIONS.split(),
    "OLD": TREES,
    "NEW": TREES,
    "DOCUMENT": DOCUMENTS,
    "ADDRESS": ADDRESSES,
    "FLAG": [False, True],
    "FLOW": [False, True, None],
    "KEY": ["a", "a:k", "a:2", "a:-1", "a:9", "b:d:e", "b:c:0", "b:c:x", "1", "f", "f:g", "x:y"],
    "STRATEGY": ["smart", "recurse", "list", "overwrite", "none", "other"],
    "SIZE": [1, "1k", "1.5 KB", "2MiB", "3b", "1x", "k", "", ".5g", "1.2.3"],
    "PATTERN": [None, "a*", "a.c", "E@b", ["x", "abc"], "("],
    "MODE": [None, 644, "0644", "0o755", "'600'", 0, "4755", "keep"],
    "ROUTE": ["json", "yaml", "plain", "missing", "moved"],
}

CALLS = r"""
[(it, [base.__name__ for base in getattr(exceptions, it).__mro__]) for it in EXCEPTIONS.split()]
shown(exceptions.SaltException(VALUE)), exceptions.SaltInvocationError(VALUE).pack()
shown(exceptions.CommandExecutionError(TEXT))
shown(exceptions.CommandExecutionError(TEXT, info={"changes": OLD, "errors": ["a\nb", [1]]}))
shown(exceptions.CheckError("Failed!", info=DOCUMENT)), shown(exceptions.CheckError("", {"changes": 1}))
shown(exceptions.SaltRenderError("bad", 8, "line\n" * 20, trace=TEXT))
exceptions.FileLockError("a", 5).time_start, exceptions.get_error_message(KeyError(1))
stringutils.to_bytes(VALUE)
stringutils.to_str(VALUE), stringutils.to_unicode(VALUE, normalize=True)
stringutils.to_str(b"\xff", ["utf-8", "latin-1"]), stringutils.to_bytes("é", "ascii", "replace")
stringutils.to_num(TEXT), stringutils.to_none(TEXT), stringutils.contains_whitespace(TEXT)
stringutils.is_quoted(VALUE or "a"), stringutils.dequote(VALUE or "a"), stringutils.is_hex(VALUE)
stringutils.is_binary(VALUE), [stringutils.is_binary(it) for it in (b"a\0", b"\1\2a", b"\xc3")]
stringutils.human_to_bytes(SIZE, handle_metric=FLAG), stringutils.human_to_bytes(SIZE, "M")
stringutils.check_whitelist_blacklist("abc", PATTERN, ["z", "a*"][FLAG])
stringutils.check_include_exclude("abc", PATTERN), stringutils.check_include_exclude("abc", "*", PATTERN)
stringutils.get_diff([b"\xff\n", "a\n"], ["a\n"], "x", "y"), len(stringutils.random(9))
[stringutils.camel_to_snake_case(it) for it in ("aB", "HTTPServer", "getHTTP2Url", "A")]
stringutils.snake_to_camel_case("a_bc_d", FLAG)
data.is_true(VALUE), data.is_iter(VALUE), data.is_list(VALUE), data.is_dictlist([VALUE])
data.decode([VALUE], keep=FLAG, preserve_tuples=FLAG), data.decode(datetime.datetime(2020, 1, 2))
data.encode({"k": VALUE}, preserve_tuples=FLAG), data.decode_list(("a", b"b")), data.decode_dict(OLD)
data.to_uppercase(VALUE), data.to_lowercase(VALUE), data.stringify([VALUE])
(it := data.CaseInsensitiveDict({"Ab": 1}, aB=2, c=3)), it["AB"], it == {"ab": 2, "C": 3}
data.traverse_dict_and_list(OLD, KEY, "none"), data.traverse_dict(OLD, KEY, "none")
data.compare_dicts(OLD, NEW), data.compare_lists(list(OLD), list(NEW))
data.recursive_diff(OLD, NEW, ignore_order=FLAG), data.recursive_diff(OLD, NEW, ["e"], False, FLAG)
data.recursive_diff(OrderedDict(a=1, b=2, c=3), OrderedDict(b=2, a=1, c=3), ignore_order=FLAG)
data.recursive_diff({1, 2}, {2, 3}), data.recursive_diff((1, 2), [1]), data.recursive_diff(1, VALUE)
data.repack_dictlist(["a", {"b": VALUE}, {"c": [{"d": 1}]}], FLAG, key_cb=str.upper)
data.repack_dictlist([{"c": [{"d": 1}]}, VALUE], recurse=True), data.repack_dictlist("[a: 1]")
data.exactly_one([VALUE, 1]), data.exactly_n([VALUE, 1], 2), data.sorted_ignorecase("bAC")
data.filter_falsey([VALUE, {"a": VALUE}], int(FLAG)), data.filter_falsey([0, ""], None, [int])
dictupdate.merge(OLD, NEW, STRATEGY, merge_lists=FLAG), OLD
dictupdate.update(OLD, NEW, FLAG, True, True), OLD
dictupdate.update({}, VALUE)
dictupdate.set_dict_key_value(OLD, KEY, 1), dictupdate.ensure_dict_key(OLD, KEY)
dictupdate.append_dict_key_value(OLD, KEY, 1)
dictupdate.extend_dict_key_value({}, "a:b", VALUE)
dictupdate.update_dict_key_value(OLD, KEY, {"n": 1})
dictdiffer.deep_diff(OLD, NEW), dictdiffer.deep_diff(OLD, NEW, ["a", "g"])
(it := dictdiffer.diff(NEW, OLD)).added(), it.removed(), it.changed(), it.unchanged()
(it := dictdiffer.recursive_diff(OLD, NEW, FLAG)).diffs, it.old_values, it.new_values
(it := dictdiffer.recursive_diff(OLD, NEW, FLAG)).added(), it.removed(), it.changed(), it.unchanged()
(it := dictdiffer.recursive_diff(OLD, NEW, False)).added(True, "/"), it.removed(True)
dictdiffer.recursive_diff({"a": {"b": 1}, "c": ["x"]}, {"a": {"b": "s"}, "d": 2}, FLAG).changes_str
args.yamlify_arg(WORD), args.parse_kwarg(WORD)
args.parse_input([WORD, 10**19, {"__kwarg__": True, "k": 1}], FLAG, ["a"])
args.clean_kwargs(a=1, __pub_b=2, _c=3), args.split_input(TEXT), args.split_input([1], str), args.test_mode(Test=VALUE)
args.invalid_kwargs({"a": 1})
args.get_function_argspec(lambda a, b=1, *c, d=2, **e: 0, FLAG), args.arg_lookup(lambda a, b=1: 0)
args.shlex_split(VALUE)
versions.version_cmp(V1, V2), versions.version_cmp(V1, V2, True), versions.LooseVersion(V1) >= V2
versions.Version(V1) < V2, versions.Version(V1) == V2, versions.parse(V1).release
[versions.compare("1.2", it, V1) for it in ("<", "<=", "==", "!=", ">=", ">", "=")]
versions.version_cmp(TEXT, "1"), versions.LooseVersion("1.2-b~é").version
utils.json.dumps(DOCUMENT, indent=1), utils.json.loads(b'["\xc3\xa9"]'), utils.json.find_json("[x] {}")
utils.json.find_json("[x")
utils.yaml.safe_dump(DOCUMENT, default_flow_style=FLOW, sort_keys=FLAG)
utils.yaml.safe_dump(DOCUMENT), utils.yaml.safe_dump(DOCUMENT, indent=4, width=30, explicit_start=True)
utils.yaml.safe_dump(TEXT), utils.yaml.safe_dump(FLOW), utils.yaml.safe_dump(b"\xff")
utils.yaml.safe_dump([TEXT]), utils.yaml.safe_dump(DOCUMENT, it := io.StringIO()), it.getvalue()
utils.yaml.safe_load(io.StringIO("a: &x {b: 010, 1: [on, ~]}\nc: {<<: *x, d: 2020-01-01}"))
utils.yaml.safe_load("\ufeffa: é\r\n".encode()), utils.yaml.safe_load("a: é".encode("utf-16"))
raises(utils.yaml.YAMLError, utils.yaml.safe_load, "{a: 1, a: 2}"), utils.yaml.safe_load("")
serializers.yaml.serialize(DOCUMENTS[0], default_flow_style=FLOW), serializers.yaml.deserialize(TEXT or "1")
serializers.json.serialize(DOCUMENT), serializers.json.deserialize(TEXT)
configparser.serialize({"s": {"K": 1}}), configparser.deserialize("[s]\nK: 1\n" + TEXT)
files.normalize_mode(MODE), files.st_mode_to_octal(MODE), files.safe_filename_leaf("a/b:é?")
write(files.fopen("f", "w"), "é\r\n"), files.fopen("f").read(), files.fopen("f", binary=True).read()
files.fopen(1, "w")
write(files.flopen("f", "a"), "x"), write(files.fpopen("g", "w", mode=0o640), "y"), listing()
write(atomicfile.atomic_open("f"), "x"), write(atomicfile.atomic_open("./old", "wb"), b"y"), listing()
raises(TypeError, write, atomicfile.atomic_open("old"), 1), listing()
atomicfile.atomic_open("old", "a")
files.copyfile("old", "./new"), files.copyfile("d/inner", "./old"), listing()
files.recursive_copy("d", "e"), files.rename("old", "new"), files.rm_rf("link"), listing()
files.remove("none"), files.safe_rm("d"), files.rm_rf("d"), listing()
files.remove("d")
[(files.is_text(it), files.is_binary(it), files.is_empty(it)) for it in ("old", "d", "none")]
os.path.basename(files.mkstemp(dir="."))[:11], within(files.set_umask(0o27), files.get_umask)
within(files.wait_lock("f"), listing), listing()
files.wait_lock("f", "old", timeout=0.01, sleep=0.01).__enter__()
path.which(TEXT), path.which("sh"), path.which("d/inner"), path.which("d"), path.which_bin(["x y", "sh"])
path.join(TEXT, "/a//", "../b", b"c"), path.join(), sorted(path.os_walk("d")), path.readlink("link")
path.check_or_die(TEXT)
decorators.path.which("sh")(len)("a"), decorators.path.which_bin(["x y", "sh"])(len)("a")
decorators.path.which("x y")(len)("a")
(it := decorators.memoize(lambda *a, **k: []))([1], a=2) is it([1], a=2), it(1) is it(2)
decorators.ignores_kwargs("a")(dict)(a=1, b=2), decorators.allow_one_of("a", "b")(lambda a, b: 1)(0, 0)
decorators.require_one_of("a", "b")(lambda a, b: 1)(FLAG, b=FLOW)
[f"salt_calls.{it}" in __salt__ for it in ("met", "unmet", "command")], __salt__["salt_calls.replaced"]()
functools.namespaced_function(lambda a=1: (a, X), {"X": 2})(), functools.alias_function(shown, "b").__name__
list(utils.itertools.split(" a,,b c,")), list(utils.itertools.split(",a,,b,", ","))
[getattr(platform, f"is_{it}")() for it in "linux windows darwin freebsd sunos smartos proxy aarch64".split()]
hashutils.md5_digest(TEXT), hashutils.sha256_digest(TEXT), hashutils.hmac_compute(TEXT, "k")
hashutils.base64_b64encode(VALUE), hashutils.base64_encodestring(VALUE)
hashutils.base64_b64decode(["w6k=", "/w=="][FLAG]), hashutils.get_hash("old", "sha1", 2)
hashutils.hmac_signature("a", "k", ["x", "eNqRURuGXBxbTq7Jq1C0bHRAfSbAcPnPfaiOpwsM1aQ="][FLAG])
user.get_user(), user.get_uid(), user.get_uid("x y"), user.get_gid("root"), user.get_default_group("root")
user.get_group_list("root", FLAG), user.get_gid_list("root"), user.get_group_list("x y")
[it(ADDRESS) for it in (network.is_ip, network.is_ipv4, network.is_ipv6, network.is_subnet)]
network.in_subnet(ADDRESS, ["10.9.9.9", "fd00::1"]), net.ipv4_addr(ADDRESS), net.ip_addr(ADDRESS)
network.calc_net(ADDRESS)
network.get_net_start("10.1.2.3", "255.255.0.0"), network.get_net_size("255.255.240.0")
network.cidr_to_ipv4_netmask(TEXT), network.cidr_to_ipv4_netmask(20), net.netmask(VALUE)
network.mac2eui64("00:1A:2b:3c:4d:5e"), network.mac2eui64("001a.2b3c.4d5e", ADDRESS)
[net.mac(it) for it in ("0:1a:2B:3:4:5", "0-1:2:3:4:5", "0:1")], network.host_to_ips("127.0.0.1")
network.ip_addrs("x*", FLAG, {"x0": {"inet": [{"address": "127.0.0.1"}, {"address": "9.0.0.1"}]}})
state.gen_tag({"state": "a", "__id__": 1, "name": "c", "fun": "d"}), salt.state.STATE_INTERNAL_KEYWORDS
state.merge_subreturn({"comment": TEXT}, {"name": "n", "result": FLAG, "comment": "c", "changes": {1: 2}})
jid.is_jid(jid.gen_jid({"unique_jid": FLAG})), jid.is_jid("1"), beacons.list_to_dict([{"a": 1}, {"b": 2}])
systemd.booted(), systemd.offline(), version.__version_info__, exitcodes.EX_STATE_FAILURE, exitcodes.EX_NOPERM
cmdmod._run_quiet("echo a | cat", python_shell=FLAG), cmdmod._run_quiet("echo a | cat")
cmdmod._run_all_quiet("false")["retcode"], file.directory_exists("/")
utils.http.query(URL + ROUTE, decode=FLAG, status=FLAG, raise_error=not FLAG, opts={})
utils.http.query(URL + "json?a=1", "POST", {"b": "é ="}, {"c": 1}, header_dict={"X-A": "b"}, opts={})
utils.http.query(URL + "json", "PUT", data="é", username="u", password="p", text=True, opts={})
utils.http.query(URL + "plain", headers=True, decode_body=FLAG, opts={})["headers"]["content-type"]
"""

EXCEPTIONS = """ArgumentValueError AuthenticationError CheckError CommandExecutionError
    CommandNotFoundError FileLockError InvalidConfigError InvalidKeyError MinionError NotImplemented
    SaltClientError SaltCloudConfigError SaltConfigurationError SaltInvocationError SaltRenderError
    SaltRunnerError SaltSystemExit TimeoutError"""


@depends("os", True)
def met():
    return True


@depends("os", "not_imported")
def unmet():
    return True


@depends("false", retcode=0)
def command():
    return True


@depends(False, fallback_function=lambda: "fallback")
def replaced():
    return "original"


class _Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        route = self.path[1:].partition("?")[0]
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = [self.headers[name] for name in ("X-A", "Authorization")]
        body = json.dumps([self.command, self.path, sent, headers]).encode()
        self.send_response({"missing": 404, "moved": 302}.get(route, 200))
        self.send_header("Content-Type", f"application/{route}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", "/json")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def _shown(error):
    """An exception's texts, without the words that introduce `info`, which are our own."""
    texts = [str(error), error.message, getattr(error, "strerror_without_changes", "")]
    return [re.sub(r"[A-Z][a-z ]+:\n\n", "", it) for it in texts], getattr(error, "info", None)


def _raises(kind, function, *args):
    try:
        function(*args)
    except kind:
        return True
    return False


def _write(opening, content):
    with opening as file:
        file.write(content)


def _within(context, function):
    with context:
        return function()


def _listing():
    files = (it for it in Path().rglob("*") if it.is_file())
    return {str(it): (it.read_bytes(), oct(it.stat().st_mode)) for it in files}


def _canonical(value):
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(map(_canonical, value.items()))) + "}"
    if isinstance(value, (set, frozenset)):
        return f"set({sorted(map(_canonical, value))})"
    if isinstance(value, (list, tuple)):
        return ("[{}]" if isinstance(value, list) else "({})").format(
            ", ".join(map(_canonical, value))
        )
    return repr(value)


def _evaluate(code, names):
    try:
        return _canonical(eval(code, names))
    except (NameError, AttributeError, ImportError):
        raise
    except ValueError:
        return "raises ValueError"
    except Exception as error:  # noqa: BLE001
        return f"raises {type(error).__name__}"


def _in_new_directory(code, names):
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.mkdir("d")
        os.symlink("d", "link")
        for name, mode in (("old", 0o640), ("d/inner", 0o755)):
            Path(name).write_text(name)
            os.chmod(name, mode)
        try:
            return _evaluate(code, names)
        finally:
            os.chdir("/")


def results():
    """Returns what each expression gives, or the class of what it raises."""
    from copy import deepcopy

    for name in ("utils.http", "utils.itertools", "serializers.json", "serializers.yaml"):
        importlib.import_module(f"salt.{name}")
    modules = MODULES.split() + [f"utils.{name}" for name in UTILS.split()]
    names = {it.rpartition(".")[2]: importlib.import_module(f"salt.{it}") for it in modules}
    names.update(
        salt=salt, utils=salt.utils, exceptions=salt.exceptions, serializers=salt.serializers
    )
    names.update(os=os, io=io, datetime=datetime, OrderedDict=collections.OrderedDict)
    names.update(shown=_shown, raises=_raises, write=_write, within=_within, listing=_listing)
    names.update(EXCEPTIONS=EXCEPTIONS, DOCUMENTS=DOCUMENTS, __salt__=globals()["__salt__"])
    server = http.server.HTTPServer(("127.0.0.1", 0), _Echo)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    names["URL"] = f"http://127.0.0.1:{server.server_port}/"
    found = {}
    for line in CALLS.strip().splitlines():
        code = compile(line, line, "eval")
        evaluate = _in_new_directory if re.search("file|path|hash", line) else _evaluate
        used = [name for name in VARIABLES if re.search(rf"\b{name}\b", line)]
        for values in itertools.product(*(VARIABLES[name] for name in used)):
            given = {name: deepcopy(value) for name, value in zip(used, values)}
            found[f"{line} with {values}"] = evaluate(code, {**names, **given})
    server.shutdown()
    server.server_close()
    return found
