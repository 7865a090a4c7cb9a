//! Settings as seen by `config.*` and templates, and settings that come from grains or pillar.

use brine_harness::Site;

use super::*;

#[test]
fn config_gives_the_defaults_and_then_grains_and_pillar() {
    let mut site = Site::masterless();
    site.minion.configure(json!({
        "pillar_mask_output": false, "master_port": 4600, "state_output": null,
        "app": {"a": 1}, "ports": [1], "grains": {"app.user": "www"},
    }));
    site.set_pillar(&json!({
        "hash_type": "md5", "max_resources": 5, "mine_functions": {"test.ping": []},
        "app": {"a": 2, "b": 3}, "ports": [2], "app.port": 80, "master": {"site": "x"},
    }));
    for (call, expected) in [
        (&["config.get", "hash_type"][..], json!("sha256")),
        (&["config.get", "hash_type", "omit_opts=True"], json!("md5")),
        (&["config.option", "renderer"], json!("jinja|yaml")),
        (&["config.option", "master_port"], json!(4600)),
        (&["config.get", "state_output"], json!("full")),
        (&["config.get", "mine_interval"], json!(60)),
        (&["config.get", "log_level"], json!("info")),
        (&["config.get", "saltenv", "base"], json!(null)),
        (&["config.get", "file_client"], json!("local")),
        (&["config.get", "conf_file"], json!(site.minion.dir().join("minion"))),
        (&["config.get", "max_resources"], json!(5)),
        (&["config.get", "finish_jobs_timeout"], json!(900)),
        (&["config.get", "mine_functions"], json!({"test.ping": []})),
        (&["config.get", "grains:id"], json!(Site::ID)),
        (&["config.get", "site"], json!("x")),
        (&["config.get", "site", "omit_master=True"], json!("")),
        (&["config.option", "hosts.file"], json!("/etc/hosts")),
        (&["config.option", "app", "omit_opts=True"], json!({"a": 2, "b": 3})),
        (&["config.option", "app.*", "wildcard=True"], json!({"app.user": "www", "app.port": 80})),
        (&["config.merge", "app"], json!({"a": 1, "b": 3})),
        (&["config.merge", "ports"], json!([1, 2])),
    ] {
        assert_eq!(site.minion.answer(&[&["--local"], call].concat()), expected, "{call:?}");
    }
}

#[test]
fn templates_of_states_and_of_pillar_see_the_defaults_and_the_runs_own_settings() {
    let site = Site::with_master();
    site.fleet
        .write("pillar/data.sls", "p: {{ salt['config.get']('hash_type') }} {{ opts.state_top }}");
    let sls = "{% set get = salt['config.get'] %}\
        {{ [pillar.p, opts.hash_type, get('test'), get('saltenv'), get('pillarenv'), \
        opts.grains.id, opts.pillar | length] | join(' ') }}: test.nop";
    let applied = site.apply(sls, &["test=True", "saltenv=base", "pillarenv=base"]);
    applied.assert_summary(&format!("sha256 top.sls sha256 True base base {} 1:ok", Site::ID));
}

#[test]
fn a_blackout_stops_jobs_until_a_good_pillar_or_the_grains_lift_it() {
    let fleet = Fleet::new();
    let blackout = "minion_blackout: True\nminion_blackout_whitelist: [test.echo]";
    let (master, root) = master_of(&fleet, &[TOP, ("app.sls", blackout)]);
    let minion = fleet.minion("a", &[&master], json!({"dummy_resource_count": 1}));
    master.wait_for_count(json!({"dummy": 1}));
    let touch = format!("touch {}/ran", fleet.dir().display());
    master.brine(&["a", "cmd.run", &touch]).fails(1, "in blackout");
    master.brine(&["-C", "T@dummy", "test.ping"]).fails(1, "in blackout");
    assert_eq!(master.job(&["a", "test.echo", "x"])["a"], "x");

    fs::write(root.join("app.sls"), "{{ typo }}").unwrap();
    master.brine(&["a", "saltutil.refresh_pillar"]).fails(1, "there is no pillar");
    master.brine(&["a", "cmd.run", &touch]).fails(1, "in its pillar");
    assert!(!fleet.dir().join("ran").exists());
    fs::write(root.join("app.sls"), "minion_blackout: False").unwrap();
    master.job(&["a", "saltutil.refresh_pillar"]);

    master.job(&["a", "grains.setval", "minion_blackout", "True"]);
    master.brine(&["a", "test.ping"]).fails(1, "in its grains");
    minion.answer(&["grains.setval", "minion_blackout", "False"]);
    master.job(&["a", "cmd.run", &touch]);
}

#[test]
fn the_pillar_can_restrict_the_commands_of_jobs() {
    let fleet = Fleet::new();
    let lists = "cmd_whitelist_glob: ['echo *']\ncmd_blacklist_glob: ['*secret*']";
    let (master, _) = master_of(&fleet, &[TOP, ("app.sls", lists)]);
    let _minion = fleet.minion("a", &[&master], json!({}));
    assert_eq!(master.job(&["a", "cmd.run", "echo 1/2"])["a"], "1/2");
    master.brine(&["a", "cmd.run_all", "cmd=id"]).fails(1, "`cmd_whitelist_glob` in the pillar");
    master.brine(&["a", "cmd.shell", "echo secret"]).fails(1, "`cmd_blacklist_glob`");
    let run = ["a", "cmd.run", "echo {{ 'SECRET' | lower }}"];
    let by_position = [&["None"; 7][..], &["False", "jinja"]].concat();
    for template in [&["template=jinja"][..], &by_position] {
        master.brine(&[&run[..], template].concat()).fails(1, "`template` cannot be used");
    }
}

#[test]
fn the_pillar_can_hide_the_diffs_of_templates_and_the_states_that_changed_nothing() {
    let site = Site::masterless();
    site.set_pillar(&json!({"obfuscate_templates": true, "state_data": "terse"}));
    site.set_files(&[("new", "new\n")]);
    write_tree(&site.root, [("a", "old\n"), ("b", "old\n")]);
    let sls = "a: {file.managed: [name: '@ROOT@/a', source: 'salt://new', template: jinja]}\n\
               b: {file.managed: [name: '@ROOT@/b', source: 'salt://new']}\nc: test.nop";
    let applied = site.apply(sls, &[]).assert_summary("a:changed b:changed");
    assert_eq!(applied.result("a")["changes"]["diff"], "<Obfuscated Template>");
    assert!(applied.result("b")["changes"]["diff"].as_str().unwrap().contains("+new"));
}

#[test]
fn a_check_lists_what_the_pillar_defines_and_the_minion_cannot_run() {
    let site = Site::masterless();
    site.set_files(&[("a.sls", "a: test.nop")]);
    site.set_pillar(&json!({"mine_functions": {"test.ping": []}}));
    site.call(&["state.check"]).ok();
    site.set_pillar(&json!({
        "mine_functions": {"docker.ps": []}, "beacons": {"twilio": []},
        "schedule": {"tea": {"function": "test.ping", "when": "tea time"}},
    }));
    let report = site.call(&["--out=json", "state.check"]).fails(1, "docker.ps").json();
    let places = report["local"]["lacking"].as_object().unwrap().values();
    let places = Vec::from_iter(places.map(|it| it[0].as_str().unwrap()));
    assert_eq!(places, ["mine_functions.docker.ps", "schedule.tea.when", "beacons.twilio"]);
}
