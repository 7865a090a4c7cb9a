//! Custom modules load, and call Brine and each other, as in Salt.

use brine_harness::Site;
use serde_json::{Value, json};

const MAIN: &str = r#"
import collections, datetime, json, logging, os
from os.path import join
import plain, neighbour
from salt.exceptions import CommandExecutionError

__virtualname__ = "own"
__virtual_aliases__ = ("alias",)
__func_alias__ = {"list_": "list"}
__salt__ = {}
_seen = {}

def __init__(opts):
    _seen["id"] = opts["id"]

def __virtual__():
    return __virtualname__ if "cmd.run" in __salt__ else False

def _private(): pass
def list_(): return "listed"
def apply(function): return function()

def names():
    wanted = "own.list own.list_ alias.list own._private own.join main.list some.listed some.other"
    wanted += " refused.f unnamed.f ignored.f pack.inner test.ping test.echo json.loads"
    return [name for name in wanted.split() if name in __salt__]

def given():
    logging.getLogger(__name__).trace("Salt has this level")
    return [
        _seen["id"] == __grains__["id"] == __opts__["id"],
        __pillar__.get("colour"),
        __salt__.test.echo("built in"),
        __salt__["test.ping"](),
        __salt__.get("no.such", "default"),
        __salt__["own.apply"](lambda: "not data"),
        __salt__["pack.inner"](),
        [__utils__["plain.shout"]("a"), plain.shout("b"), __utils__["plain.join"]("c", "d")],
        [neighbour.NAME, json.loads("1"), __salt__["json.loads"]()],
    ]

def caught():
    try:
        __salt__["cmd.run"]("exit 1", python_shell=True, raise_err=True)
    except CommandExecutionError:
        __context__["retcode"] = 0
        return "caught"

def down(levels):
    __context__["calls"] = __context__.get("calls", 0) + 1
    if not levels:
        return __context__["calls"]
    template = "{{ salt['own.down'](%d) }}" % (levels - 1)
    return int(__salt__["slsutil.renderer"](string=template, default_renderer="jinja"))

def fresh():
    before = __grains__.get("added")
    __salt__["grains.setval"]("added", 1)
    return [before, __grains__["added"]]

def keywords(**kwargs): return kwargs.get("__pub_fun")
def fails():
    __context__["retcode"] = 3
    return "failing"

def converted():
    return {
        "tuple": (1, {"b", "a"}),
        "bytes": b"text",
        "date": datetime.date(2020, 1, 2),
        "ordered": collections.OrderedDict(a=(n for n in range(2))),
        80: None,
    }
"#;

const TREE: [(&str, &str); 11] = [
    ("_modules/main.py", MAIN),
    ("_modules/neighbour.py", "NAME = 'neighbour'"),
    ("_modules/test.py", "def ping(): return 'overridden'"),
    ("_modules/json.py", "def loads(): return 'custom'"),
    ("_modules/some.py", "__load__ = ['listed']\ndef listed(): pass\ndef other(): pass"),
    ("_modules/refused.py", "def __virtual__(): return False, 'no widget here'\ndef f(): pass"),
    ("_modules/unnamed.py", "__virtualname__ = 'ignored'\ndef f(): pass"),
    ("_modules/pack/__init__.py", "from .parts import inner"),
    ("_modules/pack/parts.py", "def inner(): return 'inner'"),
    ("_utils/plain.py", "from os.path import join\ndef shout(text): return text.upper()"),
    ("_utils/json.py", "raise RuntimeError('the standard module comes first')"),
];

fn synced() -> Site {
    let site = Site::masterless();
    site.set_files(&TREE);
    site.set_pillar(&json!({"colour": "green"}));
    site.call(&["saltutil.sync_all"]).ok();
    site
}

#[track_caller]
fn answer(site: &Site, arguments: &[&str]) -> Value {
    site.call(&[&["--out=json"], arguments].concat()).ok().json()["local"].take()
}

#[test]
fn a_module_has_the_names_and_the_globals_that_salt_gives_it() {
    let site = synced();
    // The caller's directory is not searched for modules.
    site.fleet.write("logging.py", "raise RuntimeError('imported from the current directory')");
    let names =
        "own.list alias.list some.listed unnamed.f pack.inner test.ping test.echo json.loads";
    assert_eq!(answer(&site, &["own.names"]), json!(Vec::from_iter(names.split(' '))));
    assert_eq!(
        answer(&site, &["own.given"]),
        json!([
            true,
            "green",
            "built in",
            "overridden",
            "default",
            "not data",
            "inner",
            ["A", "B", "c/d"],
            ["neighbour", 1, "custom"]
        ])
    );
    site.call(&["refused.f"]).fails(1, "no widget here");
}

#[test]
fn calls_go_both_ways_and_carry_values_failures_and_exit_codes() {
    let site = synced();
    assert_eq!(answer(&site, &["own.down", "20"]), 21);
    assert_eq!(answer(&site, &["own.caught"]), "caught");
    assert_eq!(answer(&site, &["own.fresh"]), json!([null, 1]));
    assert_eq!(answer(&site, &["own.keywords"]), "own.keywords");
    let from_template = "string={{ salt['own.keywords']() }}";
    let rendered = answer(&site, &["slsutil.renderer", from_template, "default_renderer=jinja"]);
    assert_eq!(rendered, "None");
    site.call(&["--retcode-passthrough", "own.fails"]).fails(3, "failing");
    assert_eq!(
        answer(&site, &["own.converted"]),
        json!({
            "tuple": [1, ["a", "b"]], "bytes": "text", "date": "2020-01-02",
            "ordered": {"a": [0, 1]}, "80": null,
        })
    );
}

#[test]
fn a_missing_or_old_python_fails_only_custom_functions() {
    let mut site = Site::masterless();
    site.set_files(&[TREE[2], TREE[3]]);
    // A stand-in that runs the worker with the version of an old Python.
    let script = "#!/bin/sh\nexec python3 -c 'import runpy, sys; sys.version_info = (3, 6, 9)\n\
                  runpy.run_path(sys.argv[2], run_name=\"__main__\")' \"$@\"";
    let old = site.fleet.write("old-python", script);
    std::fs::set_permissions(&old, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let cases = [(json!("no-such-python"), "it is not in PATH"), (json!(old), "it is Python 3.6")];
    for (python, why) in cases {
        site.minion.configure(json!({"python": python}));
        site.call(&["saltutil.sync_all"]).ok();
        site.call(&["json.loads"]).fails(1, why).fails(1, "3.8 or later").fails(1, "`python`");
        assert_eq!(answer(&site, &["test.echo", "hello"]), "hello");
        site.apply("a: test.succeed_without_changes", &[]).assert_summary("a:ok");
    }
}

#[test]
fn the_built_in_function_does_not_replace_an_override_that_fails_to_load() {
    let site = Site::masterless();
    let foreign = "import no_such_library\n__virtualname__ = 'test'\n\
        def __virtual__(): return 'test'\ndef ping(): pass";
    site.set_files(&[
        ("_modules/test.py", "import no_such_library\ndef echo(text): pass"),
        ("_modules/win_test.py", foreign),
        ("_modules/hashutil.py", "1 / 0\ndef md5_digest(text): pass"),
        ("_modules/saltutil.py", "def sync_all(:"),
        ("_states/test.py", "1 / 0\ndef nop(name): pass"),
    ]);
    for _ in 0..2 {
        site.call(&["saltutil.sync_all"]).ok();
    }
    site.call(&["test.echo", "a"]).fails(1, "_modules/test.py, line 1: ModuleNotFoundError");
    assert_eq!(site.minion.answer(&["--local", "test.ping"]), true);
    site.apply("{{ salt.hashutil.md5_digest('a') }}: test.nop", &[])
        .outcome
        .fails(1, "hashutil.py");
    let run = site.apply("a: test.nop\nb: test.succeed_without_changes", &[]);
    assert!(run.result("a")["comment"].to_string().contains("_states/test.py, line 1"));
    run.assert_summary("a:failed b:ok");
}
