//! The `ini` and `apache_*` states.

use brine_harness::Sandbox;
use serde_json::json;

use super::Host;

#[test]
fn an_ini_file_keeps_every_line_that_is_not_managed() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    // Each file has a BOM, CRLF and a Latin-1 comment.
    let write = |text: &str, path: &str| {
        format!(r"printf '\357\273\277; caf\351\n{text}' | sed 's/$/\r/' > {path}")
    };
    let is = |text: &str| format!("{}; cmp /tmp/wanted /srv/a.ini", write(text, "/tmp/wanted"));
    let ini =
        |function: &str, arguments: &str| format!("ini.{function} name: /srv/a.ini, {arguments}");
    let before = r"top=1\n\n[main] ; note\n  level=info\n  ;size = 1\n  ext = a\n  ext = b\n  flag\n\n# About list\n[list]\nitems = a\n  b = c\n";
    host.sh(&write(before, "/srv/a.ini"));
    let after = before.replace("info", "debug").replace(r";size = 1\n", r";size = 1\n  size = 4\n");
    host.assert_converges(
        &ini("options_present", "sections: {top: 1, main: {level: debug, size: 4, ext: b}, new: {key: true}}"),
        json!({
            "main": {"level": {"before": "info", "after": "debug"}, "size": {"before": null, "after": "4"}},
            "new": {"before": null, "after": {"key": "True"}},
        }),
        &is(&format!(r"{after}\n[new]\nkey = True\n")),
    );
    host.assert_answers(&[
        ("ini.get_option /srv/a.ini list items", json!("a\n  b = c")),
        ("ini.get_ini /srv/a.ini", json!({"top": "1", "main": {"size": "4"}})),
        ("ini.remove_option /srv/a.ini new key", json!("True")),
    ]);
    host.assert_all_fail(&[
        (
            &ini("options_present", r#"sections: {main: {a: "1\nadmin = yes"}}"#),
            "cannot be written",
        ),
        (&ini("options_present", r#"sections: {main: {a: "1\n  [root]"}}"#), "cannot be written"),
        (&ini("options_present", "sections: {main: {'a=b': 1}}"), "cannot be written"),
        (&ini("sections_present", r#"sections: ["a]\n[b"]"#), "cannot be the name of a section"),
        (&ini("sections_present", "encoding: utf-16"), "only utf-8"),
    ]);
    host.assert_converges(
        &ini("options_absent", "sections: {top: null, main: [ext, nothing]}"),
        json!({"top": "1", "main": {"ext": "b"}}),
        "! grep -aE 'top|ext' /srv/a.ini",
    );
    let rest = r"\n# About list\n[list]\nitems = a\n  b = c\n\n[new]\n";
    host.assert_converges(
        &ini("sections_absent", "sections: [main]"),
        json!({"main": {"size": "4"}}),
        &is(rest),
    );
    host.assert_converges(
        &ini("options_present", "sections: {list: {a: 1}}, strict: true, no_spaces: true"),
        json!({"list": {"items": {"after": null}}, "new": {"after": null}}),
        &is(r"\n# About list\n[list]\na=1\n\n"),
    );
    let other = "ini.sections_present name: /srv/b.ini, sections: [one]";
    host.assert_converges(
        other,
        json!({"one": {"before": null}}),
        "[ $(cat /srv/b.ini) = '[one]' ]",
    );
    let spaced = "ini.options_present name: /srv/b.ini, separator: ' ', sections: {Port: 22}";
    host.assert_converges(
        spaced,
        json!({"Port": {"after": "22"}}),
        "[ \"$(head -1 /srv/b.ini)\" = 'Port 22' ]",
    );
}

#[test]
fn ini_values_and_sections_are_found_in_unevenly_written_files() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    for (before, sections, after) in [
        ("[s]\na = 1\n  # c\n  x==2\n\n# d\n  y\nb = 2\n", "{s: {a: 3}}", "[s]\na = 3\nb = 2\n"),
        ("[s]\na = 1\n# c\n  b = 2\n", "{s: {a: 3}}", "[s]\na = 3\n# c\n  b = 2\n"),
        ("[s]\na =\n  # n = 1\n  x\n", "{s: {n: 2}}", "[s]\na =\n  # n = 1\n  x\nn = 2\n"),
        (
            "[s]\n;n = 1\n  a = 1\n\tb = 2\n",
            "{s: {n: 2}}",
            "[s]\n;n = 1\n  n = 2\n  a = 1\n\tb = 2\n",
        ),
        (
            "[s]\n\ta = 1\n;n = 1\n  b = 2\n",
            "{s: {n: 2}}",
            "[s]\n\ta = 1\n;n = 1\n\tn = 2\n  b = 2\n",
        ),
        ("[s]\n\ta = 1\n  b = 2\n", "{s: {b: 3}}", "[s]\n\ta = 1\n  b = 3\n"),
        ("[s]\na = 1\n", "{s: null, t: null}", "[s]\na = 1\n\n[t]\n"),
        ("[s]\na = 1\n", "{s: null}, strict: true", "[s]\n"),
    ] {
        host.write("/srv/a.ini", before);
        host.write("/tmp/wanted", after);
        let state = format!("ini.options_present name: /srv/a.ini, sections: {sections}");
        assert_eq!(host.apply(&state, false)["result"], true, "{before:?}");
        host.sh("diff /tmp/wanted /srv/a.ini >&2");
        host.assert_unchanged(&state);
    }
}

#[test]
fn apache_enables_and_disables_modules_sites_and_files() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("cd /etc/apache2; touch sites-available/example.org.conf conf-available/mine.conf");
    for (kind, name, link) in [
        ("module", "rewrite", "mods-enabled/rewrite.load"),
        ("site", "example.org", "sites-enabled/example.org.conf"),
        ("conf", "mine.conf", "conf-enabled/mine.conf"),
    ] {
        let (state, test) = (
            |to| format!("apache_{kind}.{to} name: {name}"),
            format!("test -L /etc/apache2/{link}"),
        );
        host.assert_converges(&state("enabled"), json!({"old": null, "new": name}), &test);
        host.assert_converges(
            &state("disabled"),
            json!({"old": name, "new": null}),
            &format!("! {test}"),
        );
    }
    host.assert_all_fail(&[
        ("apache_module.enabled name: nothing", "does not exist"),
        ("apache_site.enabled name: '*'", "is not a name"),
    ]);
    host.assert_answers(&[
        ("apache.a2enmod headers", json!({"Mod": "headers", "Status": "Mod headers enabled"})),
        ("apache.check_mod_enabled headers", json!(true)),
    ]);
}
