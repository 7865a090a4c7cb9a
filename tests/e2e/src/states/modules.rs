//! States that need no system programs. Each is run in test mode, for real, and once more.

use brine_harness::{Site, wait_until};
use serde_json::json;

#[test]
fn guarded_commands_and_scripts_run_once() {
    let site = Site::masterless();
    site.set_pillar(&json!({"word": "a; b"}));
    site.set_files(&[
        ("s.sh", "#!/bin/sh\necho \"$1 {{ pillar.word }} {{ n }}\" >> log\n"),
        ("raw", "#!/bin/sh\necho \"{{ $2\" > raw\n"),
    ]);
    let sls = r#"
script: {cmd.script: [source: 'salt://s.sh', args: "'x y'", template: jinja, context: {n: 1}, cwd: @ROOT@, creates: @ROOT@/log]}
salt://raw 1 2: {cmd.wait_script: [cwd: @ROOT@, watch: [script]]}
told:
  cmd.run:
    - name: if [ -e told ]; then echo changed=no; else touch told; echo out; echo "changed=yes comment='made it'"; fi
    - cwd: @ROOT@
    - stateful: [test_name: 'test -e told || echo {\"changed\": true}']
"#;
    site.apply(sls, &["test=True"]).assert_summary("script:would salt://raw 1 2:ok told:would");
    assert_eq!(site.read("told"), None);
    let first =
        site.apply(sls, &[]).assert_summary("script:changed salt://raw 1 2:changed told:changed");
    assert_eq!(
        [&first.result("told")["comment"], &first.result("told")["changes"]["stdout"]],
        ["made it", "out"]
    );
    site.apply(sls, &[]).assert_summary("script:ok salt://raw 1 2:ok told:ok");
    assert_eq!(["log", "raw"].map(|it| site.read(it).unwrap()), ["x y a; b 1\n", "{{ 2\n"]);

    let cwd = format!("cwd={}", site.root.display());
    site.call(&["cmd.script", "salt://raw", "3 4", &cwd]).ok();
    assert_eq!(site.read("raw").unwrap(), "{{ 4\n");
    let sls = "a: {cmd.run: [name: sleep 60, timeout: 0.01]}\nb: {cmd.run: [name: sleep 60, timeout: 0.01, ignore_timeout: True]}
c: {cmd.run: [name: echo words, stateful: True]}";
    site.apply(sls, &[]).assert_summary("a:failed b:changed c:failed");
}

#[test]
fn no_shell_reads_the_arguments_of_a_script() {
    let site = Site::masterless();
    let show = r#"printf '[%s]' "$@""#;
    site.set_files(&[("show.sh", &format!("#!/bin/sh\n{show}")), ("bare", show)]);
    let sls = r#"
text: {cmd.script: [source: 'salt://show.sh', cwd: @ROOT@, args: 'r4$in9bow a>b ; `c` * "d e" #f']}
list: {cmd.script: [source: 'salt://show.sh', args: [a b, "it's", 5, '']]}
bare: {cmd.script: [source: 'salt://bare', args: '$HOME ~']}
name: {cmd.script: [name: 'salt://show.sh $(id) |']}
"#;
    let applied =
        site.apply(sls, &[]).assert_summary("text:changed list:changed bare:changed name:changed");
    assert_eq!(
        ["text", "list", "bare", "name"].map(|id| &applied.result(id)["changes"]["stdout"]),
        ["[r4$in9bow][a>b][;][`c`][*][d e][#f]", "[a b][it's][5][]", "[$HOME][~]", "[$(id)][|]"]
    );
    for (args, seen) in [("$a 'b c'", "[$a][b c]"), ("args=[a b, c]", "[a b][c]"), ("007", "[007]")]
    {
        let answer = site.minion.answer(&["--local", "cmd.script", "salt://show.sh", args]);
        assert_eq!(answer["stdout"], seen);
    }
}

#[test]
fn the_options_of_a_command_work_together() {
    let site = Site::masterless();
    site.set_files(&[
        ("tell", "#!/bin/sh\necho $1 >>@ROOT@/told; echo secret; echo changed=yes"),
        ("late", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.01; done; cat $0 >seen"),
    ]);
    let sls = "a: {cmd.script: [source: 'salt://tell', args: real, hide_output: True, stateful: [test_name: a trial]]}";
    site.apply(sls, &["test=True"]).assert_summary("a:would");
    assert!(!site.apply(sls, &[]).assert_summary("a:changed").outcome.stdout.contains("secret"));
    assert_eq!(site.read("told").unwrap(), "trial\nreal\n");

    let sls =
        "slow: {cmd.run: [name: sleep 60, timeout: 0.01, ignore_timeout: True, hide_output: True]}
late: {cmd.script: [source: 'salt://late', bg: True, cwd: @ROOT@]}
next: {cmd.script: [source: 'salt://tell']}
go: {file.touch: [name: @ROOT@/go]}";
    site.apply(sls, &[]).assert_summary("slow:changed late:changed next:changed go:changed");
    wait_until("the script to read itself", || site.read("seen").is_some_and(|it| !it.is_empty()));
}

#[test]
fn grains_are_set_once_and_later_templates_of_the_run_see_them() {
    let site = Site::masterless();
    site.set_files(&[("s.sh", "#!/bin/sh\necho {{ grains.app.tier }} > @ROOT@/seen")]);
    let sls = "app:tier: {grains.present: [value: 2]}
roles: {grains.list_present: [value: [a, b]]}
use: {cmd.script: [source: 'salt://s.sh', template: jinja, onchanges: [roles]]}";
    site.apply(sls, &["test=True"]).assert_summary("app:tier:would roles:would use:would");
    assert_eq!(site.minion.answer(&["--local", "grains.has_value", "app"]), false);
    site.apply(sls, &[]).assert_summary("app:tier:changed roles:changed use:changed");
    site.apply(sls, &[]).assert_summary("app:tier:ok roles:ok use:ok");
    assert_eq!(site.read("seen").unwrap(), "2\n");
    site.apply("app: {grains.present: [value: flat]}", &[]).assert_summary("app:failed");
    site.apply("app: {grains.present: [value: flat, force: True]}", &[])
        .assert_summary("app:changed");
    assert_eq!(
        site.minion.answer(&["--local", "grains.item", "app", "roles"]),
        json!({"app": "flat", "roles": ["a", "b"]})
    );
}

#[test]
fn module_run_calls_functions_in_both_of_salts_forms() {
    let site = Site::masterless();
    let sls = "new: {module.run: [test.arg: [1, b: 2], 'test.echo:again': [x], test.ping: ~]}
old: {module.run: [name: cmd.run, cmd: touch ran, cwd: @ROOT@, creates: @ROOT@/ran]}
later: {module.wait: [name: test.echo, text: told, watch: [old]]}
bad: {module.run: [name: test.false]}";
    site.apply(sls, &["test=True"]).assert_summary("new:would old:would later:ok bad:would");
    assert_eq!(site.read("ran"), None);
    let first =
        site.apply(sls, &[]).assert_summary("new:changed old:changed later:changed bad:failed");
    let changes = json!({"test.arg": {"args": [1], "kwargs": {"b": 2}}, "test.echo:again": "x", "test.ping": true});
    assert_eq!(
        (&first.result("new")["changes"], &first.result("later")["changes"]),
        (&changes, &json!({"ret": "told"}))
    );
    site.apply(sls, &[]).assert_summary("new:changed old:ok later:ok bad:failed");
}

#[test]
fn check_pillar_names_each_key_that_is_missing_or_of_another_kind() {
    let site = Site::masterless();
    site.set_pillar(&json!({"db": {"port": "5432"}}));
    let sls = "a: {test.check_pillar: [dictionary: db, string: ['db:port']]}\nb: {test.check_pillar: [integer: 'db:port', present: user]}";
    let applied = site.apply(sls, &[]).assert_summary("a:ok b:failed");
    assert_eq!(
        applied.result("b")["comment"],
        "The pillar has no `user`.\nThe pillar's `db:port` is not a whole number."
    );
}
