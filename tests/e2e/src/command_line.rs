//! Salt's flags of `brine` and `brine-call`, several functions in one call, and `brine-cp`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use brine_harness::{Fleet, Outcome, Site, previous_release, write_tree};
use serde_json::json;

#[test]
fn several_functions_run_in_one_job_each_under_its_own_restrictions() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let settings =
        json!({"dummy_resource_count": 1, "grains": {"cmd_blacklist_glob": ["touch *"]}});
    let _minion = fleet.minion("a", &[&master], settings);
    master.wait_for_count(json!({"dummy": 1}));
    assert_eq!(
        master.job(&["*", "test.ping,test.echo,cmd.run", ",x,cat", "stdin=007"]),
        json!({"a": {"test.ping": true, "test.echo": "x", "cmd.run": "007"}})
    );
    let twice = ["a", "--args-separator=/", "test.echo,test.echo", "x,y", "/", "z"];
    assert_eq!(master.job(&twice), json!({"a": ["x,y", "z"]}));

    let touch = format!("touch {}/ran,,", fleet.dir().display());
    let failed = master.brine(&["a", "--out=json", "cmd.run,no.such,test.ping", &touch]);
    let returns = failed.fails(1, "cmd_blacklist_glob").json();
    assert_eq!(returns["a"]["test.ping"], true);
    assert!(returns["a"]["no.such"].as_str().unwrap().contains("not available"));
    assert!(!fleet.dir().join("ran").exists());
    master.brine(&["a", "test.ping,test.ping"]).fails(2, "2 groups of arguments, and got 1");

    let Some(_) = previous_release() else { return };
    let mut old = fleet.prepare_minion("old", &[&master], json!({}));
    old.use_previous_release(true);
    old.start();
    crate::sessions::wait_for_ping(&master, "old");
    master.brine(&["old", "test.ping,test.echo", ",x"]).fails(1, "echo' is not available");
    let source = fleet.write("source", "x");
    let copied = master.client("brine-cp", &["old", source.to_str().unwrap(), "/nowhere/x"]);
    copied.fails(1, "'cp.recv_piece' is not available");
}

#[test]
fn flags_leave_text_unparsed_hide_missing_minions_and_switch_to_a_batch() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minions = ["a", "b", "gone"].map(|id| fleet.minion(id, &[&master], json!({})));
    minions[2].stop();
    master.wait_for_answer(&["manage.down"], |down| *down == json!(["gone"]));

    let parsed = master.job(&["a", "--no-parse=x, y", "test.arg", "x=[1]", "y=no", "z=no"]);
    assert_eq!(parsed["a"]["kwargs"], json!({"x": "[1]", "y": "no", "z": false}));
    let shown = |flag| master.brine(&["a", "test.ping", flag]).ok().stdout;
    assert_eq!(["--out=raw", "--out=quiet"].map(shown), ["{'a': True}\n", ""]);

    let hidden = master.brine(&["*", "test.ping", "--hide-timeout", "--static", "--out=json"]);
    assert_eq!(hidden.fails(1, "1 not connected").json(), json!({"a": true, "b": true}));

    // Only one minion at a time can create the directory.
    let exclusive = format!("mkdir {0} && sleep 0.3 && rmdir {0}", fleet.dir().join("x").display());
    let limited = |limit, call: &[&str]| {
        master.brine(&[&["-L", "a,b", limit, "--batch-safe-size=1"], call].concat()).ok().stderr
    };
    assert!(limited("--batch-safe-limit=2", &["cmd.run", &exclusive]).contains("in a batch"));
    assert_eq!(limited("--batch-safe-limit=3", &["test.ping"]), "");

    master.configure(json!({"show_timeout": false, "show_jid": true, "cli_summary": true}));
    let shown = master.brine(&["*", "test.ping"]).fails(1, "# of minions returned: 2").stdout;
    assert!(shown.starts_with("jid: ") && !shown.contains("gone"), "{shown}");
}

#[test]
fn a_call_takes_its_roots_and_its_id_from_flags() {
    let site = Site::masterless();
    let (one, two) = (site.root.join("one"), site.root.join("two"));
    write_tree(&one, [("top.sls", "base: {other: [s]}")]);
    write_tree(&two, [("s.sls", "{{ grains.id }}-{{ pillar.p }}: test.nop")]);
    write_tree(&site.root.join("p"), [("top.sls", "base: {other: [p]}"), ("p.sls", "p: 1")]);
    let call = |flags: &[&str]| {
        let mut command = site.minion.command("brine-call");
        command.current_dir(&site.root).args(flags).arg("state.apply");
        Outcome::of(command.args(["--file-root=one", "--file-root=two", "--pillar-root=p"]))
    };
    assert!(call(&["--local", "--id=other"]).ok().stdout.contains("ID: other-1"));
    call(&[]).fails(2, "need --local");
}

#[test]
fn a_call_under_another_id_is_not_answered_by_the_daemon() {
    let fleet = Fleet::new();
    let pillar = fleet.dir().join("pillar");
    write_tree(&pillar, [("top.sls", "base: {'*': [p]}"), ("p.sls", "me: {{ grains.id }}")]);
    let master = fleet.master("m1", json!({"pillar_roots": {"base": [pillar]}}));
    let minion = fleet.minion("a", &[&master], json!({"pillar_mask_output": false}));
    for id in ["a", "b"] {
        assert_eq!(minion.answer(&["-t30", "--id", id, "pillar.get", "me"]), id);
    }
}

#[test]
fn brine_cp_copies_files_of_any_size_and_directories() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({"dummy_resource_count": 1}));
    master.wait_for_count(json!({"dummy": 1}));
    let (from, to) = (fleet.dir().join("from"), fleet.dir().join("to"));
    let large = Vec::from_iter((0..(2 << 20) + 5).map(|_| fastrand::u8(..)));
    write_tree(&from, [("large", &large[..]), ("d/run", b"new"), ("d/e/none", b"")]);
    write_tree(&to, [("run", "old")]);
    fs::create_dir(from.join("d/empty")).unwrap();
    fs::set_permissions(from.join("d/run"), Permissions::from_mode(0o4750)).unwrap();
    for (private, mode) in [("large", 0o600), ("d/e", 0o700)] {
        fs::set_permissions(from.join(private), Permissions::from_mode(mode)).unwrap();
    }
    fs::set_permissions(to.join("run"), Permissions::from_mode(0o600)).unwrap();
    let at = |name: &str| format!("{}/{name}", to.display());
    let mode = |name: &str| to.join(name).metadata().unwrap().permissions().mode() & 0o7777;
    let cp = |words: &[&str]| {
        Outcome::of(master.command("brine-cp").current_dir(&from).arg("--out=json").args(words))
    };

    let copied = cp(&["*", "large", "d/run", to.to_str().unwrap()]).ok().json();
    assert_eq!(copied, json!({"a": {at("large"): true, at("run"): true}}));
    assert!(fs::read(at("large")).unwrap() == large);
    assert_eq!((fs::read(at("run")).unwrap(), mode("run")), (b"new".into(), 0o600));
    assert_eq!(fs::read_dir(minion.data_dir().join("transfers")).unwrap().count(), 0);
    let events = master.events("salt/job/*");
    assert!(events.iter().all(|(_, body)| body.to_string().len() < 2000) && !events.is_empty());

    cp(&["-C", "--compound", "G@id:a", "d", &at("new")]).ok();
    assert!(to.join("new/d/empty").is_dir() && to.join("new/d/e/none").is_file());
    assert_eq!(["new/d/run", "new/d/e", "large"].map(mode), [0o750, 0o700, 0o600]);
    cp(&["-C", "a", "d/e/", &at("new")]).ok();
    assert_eq!(mode("new"), mode(""));

    let partly = cp(&["-L", "a,b", "d/run", &at("renamed")]).fails(1, "Not connected").json();
    assert_eq!(partly["a"], json!({at("renamed"): true}));
    cp(&["a", "large", &at("absent/x")]).fails(1, "does not exist");
    cp(&["a", "d/run", "absent", &at("")]).fails(1, "cannot read absent");
    cp(&["a", "d", &at("")]).fails(2, "--chunked");
    cp(&["a", "d/run", "d/../d/run", &at("")]).fails(2, "both be copied");
    cp(&["a", "d/run", "run"]).fails(2, "absolute");

    let late = ["cp.recv_piece", &at("run"), "run", "eA==", "transfer=1", "offset=9"];
    minion.call(&late).fails(1, "did not arrive");
    assert_eq!(fs::read(at("run")).unwrap(), b"new");
    assert_eq!(minion.answer(&["cp.recv", "{../../up: text}", &at("")]), json!({at("up"): true}));
}

#[test]
fn runners_read_the_mine_and_show_a_state_run_as_one() {
    let mut site = Site::with_master();
    site.set_files(&[("s.sls", "first: test.nop")]);
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    crate::sessions::wait_for_ping(master, Site::ID);
    let ran = master.brine(&["*", "state.apply", "s", "--show-jid"]).ok().stdout;
    let (jid, shown) = ran.strip_prefix("jid: ").unwrap().split_once('\n').unwrap();
    assert_eq!(master.run(&["jobs.lookup_jid", jid]).ok().stdout, shown);
    assert!(shown.contains("Succeeded: 1"), "{shown}");
    assert!(master.answer(&["jobs.lookup_jid", jid])[Site::ID].is_object());

    site.minion.answer(&["mine.send", "test.ping"]);
    site.minion.answer(&["mine.send", "test.version", "allow_tgt=web*"]);
    master.wait_for_answer(&["mine.get", "*", "test.ping"], |it| *it == json!({Site::ID: true}));
    assert_eq!(
        master.answer(&["mine.get", "id:web*", "test.ping,test.version", "grain"]),
        json!({"test.ping": {Site::ID: true}})
    );
    assert_eq!(master.answer(&["mine.get", "db*", "test.ping"]), json!({}));
}
