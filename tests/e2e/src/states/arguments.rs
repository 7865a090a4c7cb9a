//! The arguments that every state accepts, and slots.

use brine_harness::{Repository, Site, program};
use serde_json::json;

#[test]
fn slots_are_resolved_after_the_guards_in_arguments_names_and_guards() {
    let site = Site::masterless();
    site.set_pillar(&json!({"app": {"dirs": [site.root], "word": "w"}}));
    let sls = r#"
write: {cmd.run: [name: echo early > @ROOT@/value; mkdir @ROOT@/d; touch @ROOT@/d/stray]}
named:
  file.managed:
    - name: __slot__:salt:pillar.get(app).dirs.0 ~ "/d/a b"
    - contents:
      - __slot__:salt:cmd.run('cat @ROOT@/value | tr e E', python_shell=True)
      - __slot__:salt:test.arg("a,b)", [1, 2], k='it\'s').kwargs.k ~ !
      - __slot__:salt:test.arg("a,b)", [1, 2]).args.1
clean: {file.directory: [name: @ROOT@/d, clean: true, require: [named]]}
skipped:
  cmd.run:
    - name: __slot__:salt:cmd.run('touch @ROOT@/ran')
    - unless: [{fun: file.file_exists, args: ['__slot__:salt:pillar.get(root) ~ /value']}]
created: {test.fail_without_changes: [creates: '__slot__:salt:pillar.get(root) ~ /value']}
placed:
  cmd.run:
    - name: echo $WORD > placed
    - cwd: __slot__:salt:pillar.get(root)
    - env: [WORD: '__slot__:salt:pillar.get(app:word)']
    - onlyif: test -e value
unclosed: {cmd.run: [name: '__slot__:salt:test.echo(x']}
unknown: {cmd.run: [name: '__slot__:salt:no.such()']}
number: {cmd.run: [name: '__slot__:salt:test.ping() ~ x']}
command: {test.nop: [onlyif: '__slot__:salt:test.echo(true)']}"#;
    let applied = site.apply(sls, &[]).assert_summary(
        "write:changed named:changed clean:changed skipped:ok created:ok placed:changed \
         unclosed:failed unknown:failed number:failed command:failed",
    );
    assert_eq!(applied.result("named")["name"], json!(site.root.join("d/a b")));
    let files = ["d/a b", "placed", "d/stray", "ran"].map(|name| site.read(name));
    assert_eq!(files, [Some("Early\nit's!\n[1,2]\n".into()), Some("w\n".into()), None, None]);
    let reasons = ["is not closed", "'no.such' is not", "is not text", "cannot be a command"];
    for (result, why) in applied.results[6..].iter().zip(reasons) {
        assert!(result["comment"].as_str().unwrap().contains(why), "{result:#}");
    }
    site.call(&["state.check"]).fails(1, "function no.such");

    let sls = "
a: {cmd.run: [name: touch @ROOT@/ran, runas: '__slot__:salt:user.info(no-such-user).name']}
b: {cmd.run: [name: 'true', onlyif: touch @ROOT@/ran, cwd: '__slot__:salt:pillar.get(typo)']}";
    let applied = site.apply(sls, &[]).assert_summary("a:failed b:failed");
    assert_eq!(applied.outcome.stdout.matches("has no value").count(), 2);
    assert_eq!(site.read("ran"), None);

    site.set_pillar(&json!({"command": "echo hunter2"}));
    let sls = "a: {cmd.run: [name: '__slot__:salt:pillar.get(command)', no_log: true]}";
    let hidden = site.apply(sls, &[]).outcome.ok();
    assert!(!hidden.stdout.contains("hunter2"), "{hidden:#?}");
}

#[test]
fn reload_pillar_gives_later_states_a_whole_pillar_of_the_same_commit_or_stops_the_run() {
    let mut site = Site::with_master();
    site.set_files(&[("t", "{{ pillar.v }} {{ pillar.given }} {{ salt['pillar.items']().v }}")]);
    let apply = |site: &Site, command: &str| {
        let sls = format!(
            "edit: {{cmd.run: [name: \"{command}\", reload_pillar: true]}}
use: {{file.managed: [name: @ROOT@/f, source: 'salt://t', template: jinja]}}"
        );
        site.apply(&sls, &["pillar={given: g}"])
    };
    let data = site.fleet.dir().join("pillar/data.sls");
    apply(&site, &format!("echo 'v: new' > {}", data.display()))
        .assert_summary("edit:changed use:changed");
    assert_eq!(site.read("f").unwrap(), "new g new");
    let applied = apply(&site, &format!("echo 'v: [' > {}", data.display()));
    applied.assert_summary("edit:failed").outcome.fails(1, "there is no pillar");

    let repository = Repository::new(&site.fleet, "git-pillar");
    let commit = |v: &str| {
        repository.commit(&[("hosts.sls", "base: {'*': [a]}".into()), ("a.sls", format!("v: {v}"))])
    };
    commit("first");
    let master = site.master.as_mut().unwrap();
    master.configure(json!({
        "ext_pillar": [{"git": [format!("main {}", repository.url())]}], "git_pillar_base": "main",
        "git_pillar_update_interval": 3600, "pillar_roots": {}, "state_top": "hosts.sls",
    }));
    master.restart();
    let update = format!(
        "{} -c {} git_pillar.update",
        program("brine-run").display(),
        master.dir().display()
    );
    apply(&site, &update).assert_summary("edit:changed use:changed");
    commit("second");
    apply(&site, &update).assert_summary("edit:failed").outcome.fails(1, "has a new commit");
    assert_eq!(site.read("f").unwrap(), "first g first");
}

#[test]
fn listening_to_an_absent_state_fails_at_the_end_and_onfail_stop_clears_the_exit_status() {
    let site = Site::masterless();
    let sls = "
changes: {test.succeed_with_changes: [listen_in: [service: gone]]}
stays: {test.nop: [listen_in: [service: unused]]}
hears: {test.nop: [listen: [file: missing, bare]]}";
    let applied =
        site.apply(sls, &[]).assert_summary("changes:changed stays:ok hears:ok ?:failed ?:failed");
    assert_eq!(
        applied.results[3]["tag"],
        "Listen_Error_|-listen_gone_|-listen_service_|-Listen_Error"
    );
    assert_eq!(applied.results[4]["name"], "listen_file:missing");
    assert!(applied.result("hears")["warnings"].to_string().contains("bare"));

    for (handler, stop, code) in
        [("nop", false, 0), ("nop", true, 1), ("fail_with_changes", false, 1)]
    {
        let sls = format!(
            "a: test.fail_without_changes\nb: {{test.{handler}: [onfail: [a], onfail_stop: {stop}]}}"
        );
        assert_eq!(site.apply(&sls, &[]).outcome.code, code, "{sls}");
    }
}

#[test]
fn a_common_argument_that_salt_acts_on_works_or_fails_and_the_others_are_warnings_in_a_check() {
    let site = Site::masterless();
    let harmless = "\
@ROOT@/a:
  file.managed:
    - runas: nobody
    - reload_modules: true
b:
  test.succeed_with_changes:
    - umask: 77
";
    let applied = site.apply(harmless, &[]);
    let warnings = Vec::from_iter(applied.results.iter().map(|it| it["warnings"].to_string()));
    assert!(warnings[0].contains("`runas`") && warnings[1].contains("`umask`"), "{warnings:?}");
    let report = site.minion.answer(&["--local", "state.check"]);
    let expected = json!({
        "argument runas of file.managed has no effect, and was ignored": ["main.sls:3"],
        "argument umask of test.succeed_with_changes has no effect, and was ignored": ["main.sls:7"],
    });
    assert_eq!(report["warnings"], expected);
    let last_line = || site.call(&["state.check"]).stdout.lines().last().unwrap().trim().to_owned();
    assert_eq!(last_line(), "Yes, the tree will run (warnings 2).");

    for (state, name) in [
        ("file.managed: [env: prod]", "`env`"),
        ("file.managed: [provider: other]", "`provider`"),
        ("cron.absent: [runas: nobody]", "`runas`"),
    ] {
        let applied = site.apply(&format!("@ROOT@/c: {{{state}}}"), &["test=True"]);
        applied.outcome.fails(1, &format!("{name} is not supported"));
    }
    assert_eq!(last_line(), "No, the tree will not run unchanged (lacking 1).");
}
