//! The arguments of `cmd.*`, `environ.*` and `test.*`, as states and as functions.

use brine_harness::{Fleet, Site, require};
use nix::unistd::Uid;
use serde_json::{Value, json};

#[test]
fn a_command_takes_salts_arguments_and_warns_of_those_that_salt_ignores() {
    let site = Site::masterless();
    site.set_pillar(&json!({"word": "pear"}));
    site.set_files(&[(
        "s.sh",
        "#!/bin/sh\necho {{ size }} {{ pillar.word }}; exit {{ code | default(0) }}",
    )]);
    let sls = r#"
user: {cmd.run: [name: echo hi, user: nobody, use_vt: False]}
terminal: {cmd.run: [name: 'test -t 1 && test -t 2 && seq 2 && echo oh >&2', use_vt: True]}
template: {cmd.run: [name: '{% raw %}echo {{ pillar.word }} $PWD{% endraw %}', cwd: '{% raw %}{{ pillar.root }}{% endraw %}', template: jinja]}
bytes: {cmd.run: [name: 'printf "\351 \n"', output_encoding: latin-1, rstrip: False]}
clean: {cmd.run: [name: 'echo "[$HOME]"', clean_env: True, shell: /bin/sh]}
script: {cmd.script: [source: 'salt://s.sh', template: jinja, size: 3]}
list: {test.show_notification: [text: {{ salt['cmd.run'](['printf', '[%s]', 'a b', '$c', 4]) | json }}, level: 1]}
quiet: {cmd.run: [name: exit 3, ignore_retcode: True]}
"#;
    let applied = site.apply(sls, &[]).assert_summary(
        "user:changed terminal:changed template:changed bytes:changed clean:changed script:changed \
         list:ok quiet:failed",
    );
    let output = |id: &str| applied.result(id)["changes"]["stdout"].as_str().unwrap();
    assert_eq!(
        ["terminal", "template", "bytes", "clean", "script"].map(output),
        ["1\n2", &format!("pear {}", site.root.display()), "é \n", "[]", "3 pear"]
    );
    assert_eq!(applied.result("terminal")["changes"]["stderr"], "oh");
    assert_eq!(applied.result("list")["comment"], "[a b][$c][4]");
    let warnings = applied.result("user")["warnings"].as_array().unwrap();
    assert!(
        warnings.len() == 1 && warnings[0].as_str().unwrap().contains("`user`"),
        "{warnings:?}"
    );

    let answer =
        |words: &[&str]| site.call(&[&["--out=json"], words].concat()).json()["local"].take();
    for (words, expected) in [
        (&["cmd.run", "echo {{ pillar.word | upper }}", "template=jinja"][..], json!("PEAR")),
        (&["cmd.run_stderr", "echo a; echo b >&2"], json!("b")),
        (&["cmd.script_retcode", "salt://s.sh", "size=1", "code=7"], json!(7)),
        (&["cmd.exec_code", "sh", "echo \"[$1]\"", "args=a b"], json!("[a b]")),
        (&["cmd.which_bin", "[no-such-program, /bin/sh]"], json!("/bin/sh")),
        (&["sys.list_modules", "s[ch][ha]*"], json!(["schedule", "shadow"])),
        (&["sys.list_state_modules", "environ"], json!(["environ"])),
        (&["test.kwarg", "a=1"], json!({"a": 1})),
        (&["mine.valid"], Value::Null),
    ] {
        assert_eq!(answer(words), expected, "{words:?}");
    }
    assert!(answer(&["cmd.run_bg", "true"])["pid"].is_u64());
    assert!(answer(&["disk.percent", "/"]).as_str().unwrap().ends_with('%'));
    assert!(answer(&["status.nproc"]).as_u64().unwrap() > 0);
    site.call(&["cmd.run", "echo why; exit 2", "raise_err=True"]).fails(1, "status 2: why");
    site.call(&["cmd.exec_code", "sh", "echo a", "template=jinja"])
        .fails(1, "`template` is not supported");
    let mine = json!({"mine_functions": {"test.ping": [], "no.such": [], "hi": {"mine_function": "test.echo", "text": "a"}}});
    site.set_pillar(&mine);
    assert_eq!(
        answer(&["mine.valid"]),
        json!({"test.ping": [], "hi": {"test.echo": [{"text": "a"}]}})
    );
}

#[test]
fn a_command_runs_in_another_root_and_leaves_no_mount() {
    require!(Uid::effective().is_root(), "root");
    let site = Site::masterless();
    // The host's programs are mounted in a private namespace, in a directory of the test.
    let prepare = "mkdir usr proc && ln -s usr/bin usr/lib usr/lib64 . && echo inside > mark";
    site.call(&["cmd.run", prepare, &format!("cwd={}", site.root.display())]).ok();
    let sls = "a: {cmd.run: [name: 'cat /mark; id -u; test -e /proc/self; exit 3', root: @ROOT@, binds: [/usr], runas: 1234, group: 1234]}
b: {cmd.run: [name: 'true', root: relative]}
c: {cmd.run: [name: pwd, root: @ROOT@, binds: [/usr], cwd: /usr/bin]}
d: {cmd.run: [name: rm mark, root: @ROOT@, binds: [/usr], cwd: /sys]}";
    let applied = site.apply(sls, &[]).assert_summary("a:failed b:failed c:changed d:failed");
    assert_eq!(applied.result("c")["changes"]["stdout"], "/usr/bin");
    assert_eq!(site.read("mark").unwrap(), "inside\n");
    let changes = &applied.result("a")["changes"];
    assert_eq!(
        (&changes["stdout"], &changes["retcode"]),
        (&json!("inside\n1234"), &json!(3)),
        "{changes}"
    );
    assert_eq!(std::fs::read_dir(site.root.join("usr")).unwrap().count(), 0);
}

#[test]
fn a_variable_reaches_the_rest_of_its_run_and_other_jobs_only_on_request() {
    let site = Site::masterless();
    let sls = r#"
SHADE: {environ.setenv: [value: blue]}
again: {environ.setenv: [value: {SHADE: blue}]}
HOME: {environ.setenv: [value: False, false_unsets: True]}
show: {cmd.run: [name: 'echo $SHADE ${HOME-unset}', shell: /bin/sh, onlyif: test "$SHADE" = blue]}
bad: {environ.setenv: [name: 'A=B', value: c]}
"#;
    site.apply(sls, &["test=True"])
        .assert_summary("SHADE:would again:would HOME:would show:ok bad:failed");
    let applied = site
        .apply(sls, &[])
        .assert_summary("SHADE:changed again:ok HOME:changed show:changed bad:failed");
    assert_eq!(applied.result("show")["changes"]["stdout"], "blue unset");
    assert_eq!(applied.result("HOME")["changes"], json!({"HOME": null}));

    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("web", &[&master], json!({}));
    master.job(&["web", "environ.setenv", "{A: job}"]);
    minion.answer(&["environ.setenv", "{B: daemon}", "update_minion=True"]);
    minion.answer(&["--local", "environ.setenv", "{A: local}", "update_minion=True"]);
    assert_eq!(master.job(&["web", "cmd.run", "echo [$A][$B]"]), json!({"web": "[][daemon]"}));
}

#[test]
fn the_test_states_take_salts_arguments() {
    let site = Site::masterless();
    site.set_pillar(&json!({"port": 1}));
    let sls =
        "a: {test.configurable_test_state: [changes: True, result: True, comment: [one, two]]}
b: {test.check_pillar: [integer: port, verbose: True]}
c: {test.succeed_without_changes: [watch: [a], result: False, comment: told]}
d: {test.configurable_test_state: [result: perhaps]}";
    let applied = site.apply(sls, &[]).assert_summary("a:changed b:ok c:failed d:failed");
    assert_eq!(
        ["a", "b", "c"].map(|id| &applied.result(id)["comment"]),
        ["one\ntwo", "The pillar's `port` is a whole number.", "told"]
    );
}
