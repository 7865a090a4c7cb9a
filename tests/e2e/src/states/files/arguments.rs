//! Extra arguments, accumulators, attributes, and moves between file systems.

use brine_harness::{Site, require};
use serde_json::json;

use super::{APPLY, Host};

#[test]
fn an_argument_without_an_effect_gives_a_warning_and_one_of_a_template_does_not() {
    let host = Host::new("");
    let states = [
        ("managed: [name: '@/a', source: salt://t.j2, template: jinja, v: 1]", None),
        ("managed: [name: '@/b', contents: b, v: 1]", Some("`v`")),
        ("managed: [name: '@/c', contents: c, backup: True]", Some("`backup`")),
        ("directory: [name: '@/d', dirmode: 700]", Some("`dirmode`")),
        ("symlink: [name: '@/e', target: a, win_owner: me]", Some("`win_owner`")),
    ];
    for ((state, warning), result) in states.iter().zip(host.apply(&states.map(|it| it.0), "")) {
        let found = result["warnings"][0].as_str();
        let fits = found.zip(*warning).map_or(found == *warning, |(found, it)| found.contains(it));
        assert!(result["result"] == true && fits, "{state}: {result:#}");
    }
    let report = host.0.call(&["--out=json", "state.check"]).json();
    assert_eq!(
        (&report["local"]["lacking"], &report["local"]["unchecked"]),
        (&json!({}), &json!([]))
    );
}

#[test]
fn accumulated_text_reaches_templates_and_the_blocks_that_require_it() {
    let site = Site::masterless();
    site.set_files(&[("t.j2", "{{ accumulator.hosts | join(',') }}")]);
    let sls = "
a: {file.accumulated: [name: hosts, filename: @ROOT@/t, text: [x, y], require_in: [file: t]]}
b: {file.accumulated: [name: hosts, filename: @ROOT@/t, text: [y, z], require_in: [file: t]]}
t: {file.managed: [name: @ROOT@/t, source: salt://t.j2, template: jinja]}
c: {file.accumulated: [filename: @ROOT@/f, text: one, require_in: [file: first]]}
d: {file.accumulated: [filename: @ROOT@/f, text: two, watch_in: [file: second]]}
first: {file.blockreplace: [name: @ROOT@/f, marker_start: A, marker_end: B, content: own]}
second: {file.blockreplace: [name: @ROOT@/f, marker_start: C, marker_end: D]}";
    site.fleet.write("work/f", "A\nB\nC\nD\n");
    for has_changes in [true, false] {
        let run = site.apply(sls, &[]);
        assert_eq!(run.result("second")["changes"] != json!({}), has_changes, "{}", run.summary());
        assert_eq!(
            [site.read("t").unwrap(), site.read("f").unwrap()],
            ["x,y,z", "A\nown\none\nB\nC\ntwo\nD\n"]
        );
    }
}

#[test]
fn attributes_are_set_and_survive_new_content() {
    let host = Host::new("touch f");
    require!(
        host.shell(&[], "chattr +d f; chattr -d f").code == 0,
        "a file system with attributes"
    );
    let state = |more: &str| format!("managed: [name: '@/f', {more}]");
    assert!(host.apply(&[state("attrs: d")], "test=True")[0]["result"].is_null());
    assert_eq!(host.changes(&state("attrs: d"))["attrs"]["new"], "d");
    assert!(host.changes(&state("attrs: d, contents: a"))["diff"].is_string());
    assert_eq!(host.changes(&state("attrs: d, contents: a")), json!({}));
    let path = host.expand_paths("@/f");
    let letters = || host.0.minion.answer(&["--local", "file.lsattr", &path])[&path].to_string();
    assert!(letters().contains('d') && host.sh("lsattr f").contains('d'));
    host.0.call(&["file.chattr", &path, "operator=remove", "attributes=d"]).ok();
    assert!(!letters().contains('d'));
}

#[test]
fn a_move_to_another_file_system_keeps_modes_and_times_and_a_failed_one_keeps_the_source() {
    let host = Host::new(
        "mkdir -p m s/d; echo a >s/d/f; chmod 604 s/d/f; touch -d @5 s/d/f; seq 99999 >big",
    );
    let (unshare, mount) = (["unshare", "-rm"], "mount -t tmpfs -o size=64k tmpfs m");
    require!(host.shell(&unshare, mount).code == 0, "unshare");
    host.write_states(&[
        "rename: [name: '@/m/s', source: '@/s']",
        "rename: [name: '@/m/big', source: '@/big']",
    ]);
    let script =
        format!("{mount}; {APPLY} | grep -c 'No space'; stat -c '%a %Y' m/s/d/f; ls -A . m");
    assert_eq!(host.shell(&unshare, &script).ok().stdout, "1\n604 5\n.:\nbig\nm\n\nm:\ns\n");
}

#[test]
fn a_patch_that_applies_only_in_part_changes_nothing_and_leaves_its_rejects() {
    let host = Host::new(
        "mkdir a b; echo 1 | tee a/x >a/y; echo 2 | tee b/x >b/y; diff -ur a b >p || echo 3 >a/y",
    );
    let state = "patch: [name: '@/a', source: '@/p', options: -p1, reject_file: '@/rejects']";
    assert_eq!(host.apply(&[state], "")[0]["result"], false);
    assert_eq!(host.sh("cat a/*; grep -c '^+2' rejects"), "1\n3\n1\n");
}

#[test]
fn a_state_can_name_its_environment_as_low_data_does() {
    let host = Host::new("");
    host.assert_all_fail(&[("managed: [name: '@/a', source: salt://tree/a, __env__: qa]", "qa")]);
    host.changes("managed: [name: '@/a', source: salt://tree/a, __env__: qa, saltenv: base]");
    assert_eq!(host.sh("cat a"), "A\n");
}

#[test]
fn a_diff_shows_latin_1_beside_utf_8() {
    let host = Host::new(r"printf 'caf\303\251\n' >old; printf 'caf\303\251\nna\357ve\n' >new");
    let changes = host.changes("managed: [name: '@/old', source: '@/new']");
    assert!(changes["diff"].as_str().unwrap().ends_with(" café\n+naïve\n"), "{changes}");
}
