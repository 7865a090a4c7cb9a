//! `state.check`

use brine_harness::{Site, write_tree};
use serde_json::json;

const APP: &str = "\
{% from 'app/map.jinja' import version %}
{% set made = salt['cmd.run']('touch @ROOT@/ran') ~ salt['zpool.status']() %}
{% for name in ['a', 'b'] %}
{{ name }}:
  zpool.present
{% endfor %}
run:
  cmd.run:
    - name: touch @ROOT@/ran
    - log_callback: x
    - pillarenv: dev
    - require_in: [a]
    - unless:
      - fun: zfs.exists
script:
  cmd.script:
    - source: salt://app/run.sh
    - template: jinja
    - order: soon
{% if false %}
unseen: lvm.lv_present
{% endif %}
";

#[test]
fn a_check_lists_everything_unsupported_with_file_and_line_and_runs_nothing() {
    let site = Site::masterless();
    site.set_files(&[
        ("top.sls", "base: {'*': [fine]}"),
        ("fine.sls", "a: {cmd.run: [name: touch @ROOT@/ran]}"),
        ("app/init.sls", APP),
        (
            "app/map.jinja",
            "{% set version = 1 %}\n{% if false %}{{ version | comic is funny }}{% endif %}",
        ),
        ("app/run.sh", "\n\n{{ salt.vault.read('x') }}"),
        ("more.sls", "extend:\n  run:\n    cmd.run:\n      - python_shell: x"),
        ("code.sls", "#!mako\na: 1"),
        ("other_hosts.sls", "a: {{ pillar.absent }}"),
    ]);
    let outcome = site.call(&["--out=json", "state.check"]).fails(1, "only in the branches");
    let report = &outcome.json()["local"];
    let order = "use of cmd.script: `order` must be a number, first or last";
    let expected = json!({
        "argument python_shell of cmd.run": ["more.sls:4"],
        "argument pillarenv of cmd.run": ["app/init.sls:11"],
        "argument log_callback of cmd.run": ["app/init.sls:10"],
        "filter comic": ["app/map.jinja:2"],
        "function zpool.status": ["app/init.sls:2"],
        "function vault.read": ["app/run.sh:3"],
        "function zfs.exists": ["app/init.sls:8"],
        "renderer mako": ["code.sls:1"],
        "state zpool.present": ["app/init.sls:4"],
        "test funny": ["app/map.jinja:2"],
        order: ["app/init.sls:16"],
    });
    assert_eq!(report["lacking"], expected);
    assert_eq!(
        report["unchecked"],
        json!(["other_hosts.sls, line 1: `pillar.absent` is undefined"])
    );
    let not_run = json!(["cmd.run", "vault.read", "zpool.status"]);
    assert_eq!((&report["not_run"], site.read("ran")), (&not_run, None));

    site.set_files(&[("fine.sls", "a: {cmd.run: [name: touch @ROOT@/ran]}")]);
    assert_eq!(site.minion.answer(&["--local", "state.check"])["files"], 1);
}

#[test]
fn a_result_that_is_not_salts_is_reported_in_states_and_logged_in_pillar() {
    let mut site = Site::masterless();
    site.set_files(&[
        ("a.sls", "@ROOT@/f: {file.managed: [source: salt://f, template: jinja]}"),
        ("f", "\n{{ sls }}"),
    ]);
    let outcome = site.call(&["--out=json", "state.check"]).fails(1, "differences");
    let what = "a variable such as `sls` or `tplroot`, which Salt leaves undefined here";
    assert_eq!(outcome.json()["local"]["differences"], json!({what: ["f:2"]}));

    let sorts = "# {{ [1] | sort(reverse=None) }}\n# {{ {} | dictsort(reverse='a') }}\n\
        # {{ [1].sort(reverse=None) }}\n# {{ [1] | sort(reverse=1) | sort(true) | sort }}";
    site.set_files(&[("a.sls", sorts)]);
    let outcome = site.call(&["--out=json", "state.check"]).fails(1, "differences");
    let what = "a `reverse` that is not a boolean, which fails in Salt";
    assert_eq!(
        outcome.json()["local"]["differences"],
        json!({what: ["a.sls:1", "a.sls:2", "a.sls:3"]})
    );

    let pillar = site.root.join("pillar");
    write_tree(&pillar, [("top.sls", "base: {'*': [p]}"), ("p.sls", "a: {{ 0 | quote }}")]);
    site.minion.configure(json!({"pillar_roots": {"base": [pillar]}}));
    let warned = site.call(&["pillar.items"]).stderr;
    assert!(warned.contains("pillar file p.sls, line 1, differs from Salt"), "{warned}");
}

#[test]
fn a_check_runs_no_function_that_changes_a_file() {
    let site = Site::masterless();
    write_tree(&site.root, [("kept", "text")]);
    let calls = "{% do salt.file.rename('@ROOT@/kept', '@ROOT@/moved') %}\
        {% do salt.file.find('@ROOT@', 'delete') %}{% do salt.file.find('@ROOT@', delete='f') %}\
        {% do salt.file.basename('@ROOT@/kept') %}";
    site.set_files(&[("a.sls", calls)]);
    let report = site.minion.answer(&["--local", "state.check"]);
    assert_eq!(report["not_run"], json!(["file.find", "file.rename"]));
    assert_eq!(site.read("kept").as_deref(), Some("text"));
}

#[test]
fn a_check_finds_python_and_errors_across_files() {
    let site = Site::masterless();
    let top = ("top.sls", "base: {'*': [a]}");
    for (file, text, finding) in [
        ("_returners/own.py", "", "Python in _returners"),
        ("b.sls", "include: [nope]", "nope"),
        ("b.sls", "b: {test.nop: [require: [pkg: missing]]}", "not in this run"),
        ("b.sls", "extend: {a: {test: [order: soon]}}", "`order` must be"),
        ("b.sls", "b: {test.nop: [listen_in: [pkg: missing]]}", "not in this run"),
    ] {
        site.set_files(&[top, ("a.sls", "include: [b]\na: test.nop"), ("b.sls", ""), (file, text)]);
        site.call(&["state.check"]).fails(1, finding);
    }
}

#[test]
fn a_check_finds_the_values_that_a_run_would_refuse() {
    let site = Site::masterless();
    for (state, finding) in [
        (r#"cmd.script: [source: 'salt://t', args: "it's"]"#, "is missing a closing"),
        ("cmd.script: [source: 'salt://t', args: [[a]]]", "a list of words"),
        ("cmd.run: [umask: 999]", "`umask`"),
        ("cmd.run: [env: A=b]", "`env"),
        ("cmd.run: [bg: True, timeout: 5]", "`bg`"),
        ("test.nop: [unless: 'true', cwd: relative]", "`cwd`"),
        ("file.managed: [source: /absent/f, template: jinja]", "the file itself"),
        (r#"file.managed: [check_cmd: "lint 'a"]"#, "is missing a closing"),
        ("file.managed: [umask: 77, unless: 'false']", "argument umask of file.managed"),
        ("file.managed: [runas: a, unless: 'false', check_cmd: a]", "argument runas of"),
        ("file.line: [mode: delete, match: '(']", "`match`"),
        ("file.blockreplace: [marker_end: E, content: E]", "holds one of the markers"),
        ("file.append: [source: 'salt://t']", "function vault.read"),
    ] {
        let sls = format!("/absent/f:\n  {state}");
        site.set_files(&[("a.sls", &sls), ("t", "{{ salt.vault.read('x') }}")]);
        site.call(&["state.check"]).fails(1, finding);
    }
}

#[test]
fn a_check_renders_a_template_with_the_accumulators_of_its_file() {
    let site = Site::masterless();
    let managed = ("a.sls", "/absent/f: {file.managed: [source: 'salt://t', template: jinja]}");
    let template = ("t", "{{ accumulator.hosts[1].upper() }}");
    let sls = "hosts: {file.accumulated: [filename: /absent/f, text: [x, z]]}";
    site.set_files(&[managed, template, ("b.sls", sls)]);
    assert_eq!(site.minion.answer(&["--local", "state.check"])["unchecked"], json!([]));
    site.set_files(&[managed, template, ("b.sls", &sls.replace("/f", "/other"))]);
    site.call(&["state.check"]).fails(1, "accumulator");
}

#[test]
fn a_check_without_a_state_tree_fails() {
    let site = Site::masterless();
    site.set_files(&[]);
    site.call(&["state.check"]).fails(1, "base has no SLS file");
}
