//! `state.check` on a tree that has Python.

use brine_harness::Site;
use serde_json::json;

const MODULE: &str = "
import os, subprocess
def port():
    import uuid
    __salt__['cmd.run']('touch @ROOT@/command')
    for change in (lambda: subprocess.run(['touch', '@ROOT@/child']), lambda: os.mkdir('@ROOT@/dir')):
        try:
            change()
        except OSError:
            pass
    return len(open(__file__).read())
def mark():
    open('@ROOT@/marked', 'w').close()
    return 1
";

#[test]
fn a_check_runs_all_python_without_changes_and_claims_only_what_it_checked() {
    let site = Site::masterless();
    site.set_files(&[
        ("_modules/own.py", MODULE),
        ("_modules/broken.py", "import no_such_library"),
        ("_states/own.py", "def present(name, size):\n    raise SystemExit"),
        ("_grains/failing.py", ""),
        ("top.sls", "base: {'*': [mine]}"),
        ("mine.sls", "a: {own.present: [size: {{ salt.own.port() + 1 }}]}"),
        ("theirs.sls", "b: {own.present: [size: {{ salt.own.port() + 1 }}]}"),
    ]);
    let check = |verdict: &str, code, options: &[&str]| {
        let outcome = site.call(&[&["--out=json", "state.check"], options].concat());
        let report = outcome.json()["local"].take();
        assert!(report["will_run"].as_str().unwrap().starts_with(verdict), "{report}");
        assert_eq!(outcome.code, code);
        report
    };
    let changes = || ["command", "child", "marked"].map(|it| site.read(it).is_some());
    let report = check("Yes", 0, &[]);
    assert!(report["warnings"].to_string().contains("no_such_library"), "{report}");
    let not_run = json!(["Python's os.mkdir", "Python's subprocess.Popen", "cmd.run"]);
    assert_eq!(report["not_run"], not_run);
    site.call(&["own.mark"]).fails(1, "is not available");

    site.fleet.write("states/writes.sls", "c: {own.present: [size: {{ salt.own.mark() }}]}");
    let report = check("Unknown", 1, &[]);
    assert!(report["unchecked"].to_string().contains("open for writing"), "{report}");
    assert_eq!(changes(), [false; 3]);
    check("Yes", 0, &["trust_python=True"]);
    assert_eq!(changes(), [true; 3]);

    site.fleet.write("states/_states/user_of.py", "def it(name): __salt__['broken.f']()");
    site.fleet.write("states/_grains/failing.py", "1 / 0");
    let unchecked = check("No", 1, &["trust_python=True"])["unchecked"].to_string();
    assert!(unchecked.contains("broken.py does not import") && unchecked.contains("failing.py"));

    site.fleet.write("states/code.sls", "#!py\ndef run():\n    return {'a': 'own.absent'}");
    site.fleet.write("states/bad.sls", "b: {own.present: [size: 1, colour: red]}\nc: own.present");
    let lacking = json!({
        "argument colour of own.present": ["bad.sls:1"], "state own.absent": ["code.sls:1"],
        "use of own.present: `size` is missing": ["bad.sls:2"],
    });
    assert_eq!(check("No", 1, &[])["lacking"], lacking);
}
