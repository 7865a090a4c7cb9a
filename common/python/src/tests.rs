//! Runs real workers against a small host. What users see is tested in `tests/e2e`.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::function::Return;
use brine_runtime::yaml::binary;
use brine_wire::Call;
use brine_wire::value::{Key, Map, Value, json, text};
use fastrand::Rng;
use tempfile::TempDir;

use crate::{Error, Files, Host, Kind, Pool, PythonSettings, Request, Session};

/// Its one function, `brine.each`, calls the functions that it is given, each on its own thread.
struct TestHost;

impl Host for TestHost {
    fn check_cancelled(&self) -> Result<()> {
        Ok(())
    }

    fn has_builtin(&self, _: Kind, name: &str) -> bool {
        name == "brine.each"
    }

    fn builtin_names(&self, _: Kind) -> Vec<String> {
        vec!["brine.each".into()]
    }

    fn call(&self, nested: &Session, _: Kind, each: &Call) -> Result<Return> {
        thread::scope(|scope| {
            let names = each.args.iter().filter_map(|name| name.value.as_str());
            let threads = Vec::from_iter(names.map(|name| scope.spawn(|| call(nested, name, []))));
            let values = threads.into_iter().map(|thread| thread.join().unwrap());
            Ok(Return::ok(values.collect::<Result<Vec<Value>, Error>>()?))
        })
    }

    fn grains(&self) -> Result<Map> {
        Ok(Map::from_iter([("os", "Plan 9".into())]))
    }

    fn pillar(&self) -> Result<Map> {
        Ok(Map::new())
    }

    fn opts(&self) -> Result<Map> {
        Ok(Map::new())
    }
}

fn call<const N: usize>(session: &Session, name: &str, args: [Value; N]) -> Result<Value, Error> {
    let call = Call { function: name.into(), args: args.map(Into::into).into(), kwargs: vec![] };
    Ok(session.call(&TestHost, &Request::new(Kind::Modules, &call))?.value)
}

/// `BRINE_TEST_PYTHON` tests another Python.
fn python() -> String {
    std::env::var("BRINE_TEST_PYTHON").unwrap_or_else(|_| "python3".into())
}

fn session(files: &[(&str, &str)]) -> (TempDir, Session) {
    let dir = TempDir::new().unwrap();
    let pool = Pool::new(&PythonSettings { python: python(), ..Default::default() }, dir.path());
    let files = Files::from_iter(files.iter().map(|&(name, text)| (name.into(), text.into())));
    (dir, pool.session(pool.store(&files).unwrap()))
}

fn random_scalar(rng: &mut Rng) -> Value {
    const PIECES: [&str; 14] =
        ["\"", "\" ", " ", ":", ",", "]", "}", "\\", "\n", "\0", "é", "😀", "1", ".nan"];
    match rng.u8(..9) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(..).into(),
        3 => f64::from_bits(rng.u64(..)).into(),
        4 => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1e16][rng.usize(..5)].into(),
        5 => Value::Number(rng.i128(..).to_string().parse().unwrap()),
        6 => binary::to_text(rng.u32(..).to_le_bytes().into()).into(),
        _ => String::from_iter((0..rng.u8(..6)).map(|_| PIECES[rng.usize(..PIECES.len())])).into(),
    }
}

fn random_value(rng: &mut Rng, levels: u8) -> Value {
    let members = 0..rng.u8(..5);
    match rng.u8(..if levels == 0 { 1 } else { 3 }) {
        0 => random_scalar(rng),
        1 => members.map(|_| random_value(rng, levels - 1)).collect(),
        _ => Value::Object(Map::from_iter(members.filter_map(|_| {
            // Python takes -0.0 and false for one key, and writes a float in another way.
            let key = Some(random_scalar(rng)).filter(|key| !key.is_f64()).and_then(Key::of)?;
            Some((key, random_value(rng, levels - 1)))
        }))),
    }
}

#[test]
fn fuzz_every_value_comes_back_from_python_as_it_was_sent() {
    let source = "def same(value): return value\ndef shown(value): return repr(value)";
    let (_dir, session) = session(&[("_modules/echo.py", source)]);
    let mut rng = Rng::with_seed(20);
    for _ in 0..2000 {
        let value = random_value(&mut rng, 4);
        let returned = call(&session, "echo.same", [value.clone()]).unwrap();
        assert_eq!(text::encode(&returned), text::encode(&value));
    }
    let marked = r#"{"80" :".inf" ,"null" :"18446744073709551616" ,"1.5" :"\ufdd0/w==","2":"3"}"#;
    assert_eq!(
        call(&session, "echo.shown", [text::decode(marked).unwrap()]).unwrap(),
        r"{80: inf, None: 18446744073709551616, 1.5: b'\xff', '2': '3'}"
    );
}

#[test]
fn a_nested_call_has_the_callers_worker_and_concurrent_ones_get_others() {
    let source = "
import os, time
from concurrent.futures import ThreadPoolExecutor

def count():
    __context__['count'] = __context__.get('count', 0) + 1
    return __context__['count']

def from_threads():
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: __salt__['brine.each']('x.count'), range(40)))
    return count()

def meet():
    place = os.path.dirname(__file__)
    open(f'{place}/met{os.getpid()}', 'w').close()
    while sum(name.startswith('met') for name in os.listdir(place)) < 2:
        time.sleep(0.01)
    return 'met'

def together(): return __salt__['brine.each']('x.meet', 'x.meet')
def die(): os._exit(3)
def die_below(): return __salt__['brine.each']('x.die')
";
    let (_dir, session) = session(&[("_modules/x.py", source)]);
    assert_eq!(call(&session, "x.from_threads", []).unwrap(), 41);
    assert_eq!(call(&session, "x.together", []).unwrap(), json!(["met", "met"]));
    session.reload();
    assert_eq!(call(&session, "x.count", []).unwrap(), 42);
    let error = call(&session, "x.die_below", []).unwrap_err().to_string();
    let expected = "_modules/x.py, line 22: Python ended: it exited with status 3";
    assert!(error.starts_with(expected), "{error}");
    assert_eq!(call(&session, "x.count", []).unwrap(), 1);
}

#[test]
fn the_index_knows_names_without_running_anything() {
    let (_dir, session) = session(&[
        ("_modules/a.py", "__virtualname__ = 'pkg'\n__func_alias__ = {'l': 'list'}\ndef l(): 1/0"),
        ("_modules/b.py", "def __virtual__(): return 'user' if 1 else (False, 'x')\ndef add(): 0"),
        ("_modules/c.py", "def __virtual__(): return name()\ndef run(): 0\nwhile True: pass"),
        ("_modules/d/__init__.py", "from .inner import *"),
        ("_modules/_private.py", "def f(): 0"),
    ]);
    let provides = |name, is_builtin| session.code().may_provide(Kind::Modules, name, is_builtin);
    for name in ["pkg.list", "user.add", "d.anything"] {
        assert!(provides(name, true), "{name}");
    }
    for name in ["pkg.install", "x.add", "cmd.run", "_private.f"] {
        assert!(!provides(name, true), "{name}");
    }
    assert!(provides("unknown.run", false) && !provides("unknown.other", false));
}

#[test]
fn source_may_be_saved_as_on_windows_or_declare_its_encoding() {
    let (_dir, session) = session(&[]);
    let source = "\u{feff}def f():\r\n    return 'é'";
    let utf16 = Vec::from_iter(source.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [source.as_bytes(), &utf16, b"# coding: latin-1\ndef f(): return '\xe9'"] {
        let code = session.pool().store(&Files::from([("_modules/x.py".into(), bytes.into())]));
        assert_eq!(call(&session.with_code(code.unwrap()), "x.f", []).unwrap(), "é");
    }
}

#[test]
fn a_grain_that_hangs_or_fails_costs_only_its_own() {
    let (_dir, session) = session(&[
        ("_grains/a.py", "def bad(): 1/0\ndef good(grains): return {'a': grains['os']}"),
        ("_grains/b.py", "import time\ndef hang():\n    time.sleep(600)"),
        ("_grains/c.py", "def later(grains): return {'c': grains['a']}"),
    ]);
    let grains = session.grains(&TestHost, Duration::from_secs(3)).unwrap();
    assert_eq!(Value::from(grains.values), json!({"a": "Plan 9", "c": "Plan 9"}));
    let places = Vec::from_iter(grains.failures.into_iter().filter_map(|failure| failure.place));
    assert_eq!(places, ["_grains/a.py, line 1", "_grains/b.py, line 3"]);
}

#[test]
fn code_is_deleted_only_when_it_is_old_unused_and_not_current() {
    let (dir, session) = session(&[("_modules/held.py", "")]);
    let pool = session.pool();
    let store = |name: &str| pool.store(&Files::from([(name.into(), Vec::new())])).unwrap();
    pool.set_current(&store("_modules/current.py")).unwrap();
    let mut roots = Vec::from_iter(
        [session.code().clone(), pool.current().unwrap(), store("_modules/unused.py")]
            .map(|code| code.root().unwrap().to_owned()),
    );
    for root in &roots {
        std::fs::File::open(root).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    roots.push(store("_modules/young.py").root().unwrap().to_owned());
    store("_modules/new.py");
    assert_eq!(Vec::from_iter(roots.iter().map(|it| it.exists())), [true, true, false, true]);
    let restarted = Pool::new(&PythonSettings::default(), dir.path()).current().unwrap();
    assert!(restarted.may_provide(Kind::Modules, "current.f", false));
    assert!(pool.store(&Files::from([("_modules/../../x.py".into(), Vec::new())])).is_err());
}

#[test]
fn the_python_unit_tests_pass() {
    let output = Command::new(python())
        .args(["-B", "-m", "unittest", "discover", "-s", "tests"])
        .env("PYTHONPATH", "worker:shim")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
