//! `state.check` on a tree that has Python.

use brine_harness::Site;
use serde_json::json;

const MODULE: &str = "
def mark(name):
    open('@ROOT@/' + name, 'w').close()
    __salt__['cmd.run']('touch @ROOT@/command')
    return {'port': 80}
";

#[test]
fn a_check_knows_custom_code_and_runs_it_only_for_this_hosts_files() {
    let site = Site::masterless();
    let uses = |name: &str| {
        format!("{name}: {{own.present: [size: {{{{ salt.own.mark('{name}').port }}}}]}}")
    };
    let (mine, theirs) = (uses("mine"), uses("theirs"));
    site.set_files(&[
        ("_modules/own.py", MODULE),
        ("_modules/broken.py", "import no_such_library"),
        ("_states/own.py", "def present(name, size):\n    raise SystemExit"),
        ("top.sls", "base: {'*': [mine]}"),
        ("mine.sls", &mine),
        ("theirs.sls", &theirs),
        ("code.sls", "#!py\ndef run():\n    return {'a': 'own.absent'}"),
    ]);
    let report = site.minion.answer(&["--local", "state.check"]);
    assert_eq!(json!([report["lacking"], report["unchecked"]]), json!([{}, []]), "{report}");
    let warnings = report["warnings"].to_string();
    for part in ["no_such_library", "theirs.sls:1", "code.sls:1"] {
        assert!(warnings.contains(part), "{warnings}");
    }
    assert_eq!(
        ["mine", "theirs", "command"].map(|it| site.read(it).is_some()),
        [true, false, false]
    );
    site.call(&["own.mark", "job"]).fails(1, "is not available");

    site.fleet.write("states/bad.sls", "b: {own.present: [size: 1, colour: red]}\nc: own.present");
    let outcome = site.call(&["--out=json", "state.check", "run_python=True"]);
    let lacking = json!({
        "argument colour of own.present": ["bad.sls:1"], "state own.absent": ["code.sls:1"],
        "use of own.present: `size` is missing": ["bad.sls:2"],
    });
    assert_eq!(outcome.json()["local"]["lacking"], lacking);
}
