//! The collations order versions as the package managers do.

use std::process::Command;

use brine_wire::value::{Value, json};

use super::Inventory;

const VERSIONS: &str = "1 1.0 1.00 1.1 1.9 1.10 1.10-1 1.10-1ubuntu2 1.10-10 1.10-2 1.10~rc1 1.10+dfsg-1 \
    1.10a 1:0.9 0:1.1 2 3.0.14-1~deb12u2 3.0.14-1 3.0.9 3.0.14 20240101 1e3 1.1.1k-5.el8 1.1.1k-12.el8.9";

/// Each version with the next in the collation's order, and whether they are equal in it.
fn neighbours(collation: &str, versions: &str) -> Vec<(String, String, bool)> {
    let records = versions.split(' ').map(|it| (it.to_owned(), json!({"v": it})));
    let inventory = Inventory::default().with("m", "package", Value::from_iter(records));
    let sql = format!(
        "SELECT v, next, v = next COLLATE {collation} FROM (SELECT v, lead(v) OVER (ORDER BY v COLLATE \
         {collation}) next FROM package) WHERE next NOTNULL"
    );
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    inventory
        .answer(&sql)
        .rows
        .iter()
        .map(|row| (text(&row[0]), text(&row[1]), row[2] == 1))
        .collect()
}

/// A missing program skips the test, except in CI.
fn has(program: &str) -> bool {
    let is_installed = Command::new(program).arg("--version").output().is_ok();
    assert!(is_installed || std::env::var_os("CI").is_none(), "the test needs {program}");
    if !is_installed {
        println!("skipped: the test needs {program}");
    }
    is_installed
}

#[test]
fn deb_agrees_with_dpkg() {
    for (one, next, is_equal) in neighbours("deb", VERSIONS).into_iter().take_while(|_| has("dpkg"))
    {
        let arguments = ["--compare-versions", &one, if is_equal { "eq" } else { "lt" }, &next];
        assert!(Command::new("dpkg").args(arguments).status().unwrap().success(), "{arguments:?}");
    }
}

#[test]
fn rpm_agrees_with_rpm() {
    let versions = format!("{VERSIONS} 1.10^git1 1_10");
    for (one, next, is_equal) in neighbours("rpm", &versions).into_iter().take_while(|_| has("rpm"))
    {
        let script = format!("%{{lua: print(rpm.vercmp('{one}', '{next}'))}}");
        let output = Command::new("rpm").args(["--eval", &script]).output().unwrap();
        assert_eq!(
            str::from_utf8(&output.stdout).unwrap().trim(),
            if is_equal { "0" } else { "-1" },
            "{script}"
        );
    }
}

#[test]
fn version_has_prereleases_first() {
    let ascending =
        "0.9 1.0.dev1 1.0-alpha 1.0-beta.2 1.0-beta.11 1.0RC1 1 1.0-5 1.1.1 1.1.1k v1.9 1.10";
    let found = neighbours("version", ascending);
    assert!(found.iter().map(|it| &it.1).eq(ascending.split(' ').skip(1)), "{found:?}");
    assert!(found.iter().all(|it| !it.2) && neighbours("version", "v1.2 1.2.0")[0].2);
}

#[test]
fn versions_are_never_silently_ordered_as_text() {
    let fleet = super::fleet();
    let openssl = |sql: &str| format!("SELECT {sql} AND name = 'openssl'");
    let old = |test: &str| openssl(&format!("minion FROM package WHERE {test}"));
    fleet.check_refused(&[
        (&old("version < '3.0.14'"), "COLLATE deb"),
        (&old("'1:3.0' >= version"), "COLLATE deb"),
        (&old("version BETWEEN '3' AND 'v3.1'"), "COLLATE deb"),
    ]);
    fleet.check(&[
        (&old("version BETWEEN '3.0.2' AND '3.0.14' COLLATE deb"), "m1"),
        (&old("version < '3.0.2' COLLATE binary"), "m2"),
        (&old("version = '3.0.9-1'"), "m1"),
        (&old("version > '3.0.' AND version > '2024.06.01'"), "m1 m2"),
    ]);
    for sql in [old("version < '3.1'"), openssl("max(version) FROM package WHERE true")] {
        let warnings = fleet.answer(&sql).warnings;
        assert!(warnings.concat().contains("versions need COLLATE"), "{sql}: {warnings:?}");
    }
    let collated = openssl("max(version COLLATE deb) FROM package WHERE true");
    assert_eq!(fleet.answer(&collated).warnings, [""; 0]);
}
