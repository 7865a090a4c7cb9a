//! Our own `salt` package, which custom code imports on a Python without Salt.

use std::fs;
use std::process::Command;

use brine_harness::{Outcome, Site, program, repo_path, require, write_tree};
use serde_json::json;

#[test]
fn a_table_of_calls_gives_what_it_gives_in_salt() {
    let salt_call = program("brine").parent().unwrap().with_file_name("salt").join("bin/salt-call");
    require!(salt_call.exists(), "Salt, which tests/install-salt installs");
    let table = fs::read_to_string(repo_path("common/python/tests/salt_calls.py")).unwrap();

    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let settings = json!({"id": "a", "root_dir": root, "module_dirs": [root]}).to_string();
    write_tree(root, [("minion", &settings), ("modules/salt_calls.py", &table)]);
    let mut command = Command::new(salt_call);
    command.arg("-c").arg(root).args(["--local", "--out=json", "salt_calls.results"]);
    let expected = Outcome::of(&mut command).ok().json()["local"].take();

    let site = Site::masterless();
    site.set_files(&[("_modules/salt_calls.py", &table)]);
    site.call(&["saltutil.sync_modules"]).ok();
    let found = site.call(&["--out=json", "salt_calls.results"]).ok().json()["local"].take();

    let expected = expected.as_object().unwrap();
    assert!(expected.len() > 2000);
    let differences = Vec::from_iter(expected.iter().filter_map(|(call, salts)| {
        let ours = &found[call.as_str()];
        (ours != salts).then(|| format!("{call}\n  Salt: {salts}\n  ours: {ours}"))
    }));
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn custom_code_reaches_brine_through_salts_names_or_learns_what_is_missing() {
    let grains = "
import salt.config, salt.grains.core, salt.modules.cmdmod, salt.utils.network
def custom():
    return {'custom': [
        salt.modules.cmdmod._run_quiet('echo a'),
        salt.config.minion_config('/etc/salt/minion')['id'] == __opts__['id'],
        salt.grains.core.os_data()['kernel'],
        'lo' in salt.utils.network.interfaces(),
    ]}";
    let states = "
from salt.states.test import succeed_with_changes
def wrapped(name): return succeed_with_changes(name)";
    let module = "
import salt.client, salt.config, salt.loader, salt.utils
def ping(): return salt.loader.minion_mods(__opts__)['test.ping']() and salt.client.Caller().cmd('test.ping')
def diff(): return __utils__['dictdiffer.recursive_diff']({}, {'k': 1}).added()
def attribute(): salt.utils.files.none()
def name(): from salt.utils.files import none
def module(): import salt.modules.none
def function(): salt.modules.cmdmod.none()
def settings(): salt.config.minion_config('/none')";
    let site = Site::masterless();
    site.set_files(&[
        ("_grains/a.py", grains),
        ("_states/a.py", states),
        ("_modules/a.py", module),
    ]);
    site.call(&["saltutil.sync_all"]).ok();
    let call =
        |words: &[&str]| site.call(&[&["--out=json"], words].concat()).ok().json()["local"].take();
    assert_eq!(call(&["grains.get", "custom"]), json!(["a", true, "Linux", true]));
    assert_eq!(call(&["a.ping"]), true);
    assert_eq!(call(&["a.diff"]), json!(["k"]));
    assert_eq!(site.run(&["state.single", "a.wrapped", "x"]).result("x")["result"], true);
    for function in ["a.attribute", "a.name", "a.module", "a.function", "a.settings"] {
        let outcome = site.call(&[function]);
        let printed = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(printed.contains("none") && printed.contains("nstall Salt"), "{printed}");
    }
}
