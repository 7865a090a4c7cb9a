//! `debconf.*`

use std::path::Path;

use brine_harness::{Sandbox, require};
use serde_json::json;

use super::Host;

#[test]
fn questions_are_answered_and_passwords_stay_hidden() {
    require!(Path::new("/usr/bin/debconf-get-selections").exists(), "debconf-utils");
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let has = |question: &str, value: &str| {
        format!("[ \"$(echo get app/{question} | debconf-communicate)\" = '0 {value}' ]")
    };
    let state = r"debconf.set name: app, data: {app/a: {type: string, value: 'two words\'},
        app/b: {type: boolean, value: 'false'}, app/c: {type: password, value: secret},
        app/d: {type: multiselect, value: [x, z]}, app/e: {type: string, value: ''}}";
    assert!(!host.apply(state, true).to_string().contains("secret"));
    let changes = json!({"app/a": r"two words\", "app/b": "false", "app/c": "(password hidden)", "app/d": "x, z"});
    host.assert_converges(
        state,
        changes,
        &format!("{}; {}", has("b", "false"), has("c", "secret")),
    );

    host.write("/tmp/salt/answers", "\u{feff}# A comment.\r\napp app/a string {{ word }}\r\n");
    let file =
        "debconf.set_file source: 'salt://answers', template: jinja, context: {word: rendered}";
    host.assert_converges(file, json!({}), &has("a", "rendered"));
    host.write("/tmp/plain", "other other/a select {{ word }}\n");
    host.assert_answers(&[
        ("debconf.set_file /tmp/plain", json!(true)),
        ("debconf.show other", json!([["other/a", "select", "{{ word }}"]])),
        (r#"debconf.set_template /tmp/plain jinja {"word":"one"} {"word":"two"}"#, json!(true)),
        ("debconf.set other other/b string 1.10 and more", json!(true)),
        (
            "debconf.show other",
            json!([["other/a", "select", "one"], ["other/b", "string", "1.10 and more"]]),
        ),
        ("debconf.show nothing", json!(null)),
    ]);
    host.write("/tmp/salt/broken", "app app/a string changed\napp app/c secret\n");
    host.assert_all_fail(&[
        ("debconf.set_file source: 'salt://broken'", "line 2 is not"),
        (
            r#"debconf.set name: app, data: {app/a: {type: string, value: "a\nb b/c string d"}}"#,
            "one line",
        ),
        ("debconf.set name: app, data: {app/a: {type: strung, value: a}}", "must be one of"),
        (
            "debconf.set name: app, data: {'app/a string': {type: string}}",
            "not the name of a question",
        ),
    ]);
    host.sh(&has("a", "rendered"));
}
