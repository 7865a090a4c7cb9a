//! Settings files that were written for Salt.

use std::os::unix::fs::symlink;
use std::process::Command;

use brine_harness::{Fleet, Outcome, Site, program, require, write_tree};
use serde_json::json;

#[test]
fn no_setting_of_salts_is_unknown_and_one_that_matters_stops_the_start() {
    let fleet = Fleet::new();
    let check = |role: &str, text: &str| {
        fleet.write(role, text);
        let mut command = Command::new(program(&format!("brine-{role}")));
        Outcome::of(command.arg("--check-config").arg("-c").arg(fleet.dir()))
    };
    let warnings = check("master", "log_file: /x\nlog_levl: info\nstate_output: highstate").ok();
    assert!(warnings.stderr.contains("log_file: this setting of Salt's does not apply"));
    assert!(warnings.stderr.contains("did you mean `log_level`?"));
    check("master", "disable_runners: [jobs]").fails(1, "applied or trusted");
    check("master", "file_ignore_regex: '('").fails(1, "line 1: file_ignore_regex");
    check("minion", "disable_modules: cmd, git").fails(1, "write a list");

    let python = program("brine").parent().unwrap().with_file_name("salt").join("bin/python");
    require!(python.exists(), "Salt, which tests/install-salt installs");
    let script = "from salt.config import *
for name in {*VALID_OPTS, *DEFAULT_MASTER_OPTS, *DEFAULT_MINION_OPTS}: print(name + ':')";
    let names = Outcome::of(Command::new(python).args(["-c", script])).ok().stdout;
    assert!(names.lines().count() > 400);
    for role in ["master", "minion"] {
        let warnings = check(role, &names).ok().stderr;
        assert!(!warnings.contains("unknown"), "{warnings}");
    }
}

#[test]
fn roots_may_be_relative_or_globs_and_ignored_files_are_not_served() {
    let fleet = Fleet::new();
    let names = ["a/kept", "a/x.swp", "a/secret/key", "f/one/1", "f/two/2", "f/two/.svn/entries"];
    write_tree(&fleet.dir().join("srv"), names.map(|name| (name, "text")));
    write_tree(&fleet.dir().join("srv/a/.git"), [("config", "text")]);
    for (link, target) in [("alias", "secret"), ("key", "secret/key"), ("git", ".git")] {
        symlink(target, fleet.dir().join("srv/a").join(link)).unwrap();
    }
    let settings = |prefix: &str| {
        let roots = ["srv/a", "srv/f/*", "srv/f/none-*"].map(|root| format!("{prefix}/{root}"));
        json!({
            "file_roots": {"base": roots}, "file_ignore_glob": ["*.swp", "secret/*"],
            "file_ignore_regex": r"/\.svn($|/)",
        })
    };
    let master = fleet.master("m1", settings(fleet.dir().to_str().unwrap()));
    let mut minion = fleet.prepare_minion("a", &[&master], settings("."));
    for flag in ["--local", "--timeout=30"] {
        let call = |words: &[&str]| {
            let mut command = minion.command("brine-call");
            command.current_dir(fleet.dir()).args([flag, "--out=json"]).args(words);
            Outcome::of(&mut command).ok().json()["local"].take()
        };
        assert_eq!(call(&["cp.list_master"]), json!(["1", "2", "kept"]));
        assert_eq!(call(&["cp.get_file_str", "salt://2"]), "text");
        for path in ["x.swp", "secret/./key", ".svn/entries", "alias/key", "key", "git/config"] {
            assert_eq!(call(&["cp.get_file_str", &format!("salt://{path}")]), false, "{path}");
        }
    }
    minion.configure(json!({"file_roots": {"base": [fleet.dir().join("unmounted/*")]}}));
    minion.call(&["--local", "cp.list_master"]).fails(1, "cannot open the directory");
}

#[test]
fn a_disabled_module_runs_as_no_function_state_or_condition() {
    let mut site = Site::masterless();
    site.minion.configure(json!({"disable_modules": ["cmdmod", "test"], "append_domain": "lan"}));
    site.call(&["cmd.run", "true"]).fails(1, "disable_modules");
    assert_eq!(site.minion.answer(&["--local", "sys.list_functions", "cmd"]), json!([]));
    for sls in [
        "touch @ROOT@/ran: cmd.run",
        "a: {test.nop: [unless: touch @ROOT@/ran]}",
        "a: {test.nop: [unless: [{fun: cmd.run, cmd: touch @ROOT@/ran}]]}",
        "a: {module.run: [cmd.run: [cmd: touch @ROOT@/ran]]}",
        "{{ salt['cmd.run']('touch @ROOT@/ran') }}",
    ] {
        site.apply(sls, &[]).outcome.fails(1, "cmd.run");
        assert_eq!(site.read("ran"), None, "{sls}");
    }
    site.apply("{{ grains.id }}: test.nop", &[]).assert_summary(&format!("{}.lan:ok", Site::ID));
}

#[test]
fn a_minion_whose_master_is_disabled_makes_local_calls_and_runs_no_daemon() {
    let mut site = brine_harness::Site::masterless();
    site.minion.configure(json!({"master_type": "disable"}));
    assert_eq!(site.minion.answer(&["pillar.keys"]), json!(["root"]));
    site.minion.client("brine-minion", &[]).fails(1, "`master_type` is `disable`");
}
