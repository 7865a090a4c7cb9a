//! `tests/layers`, on made-up workspaces.

use std::process::Command;

use brine_harness::{Outcome, repo_path, write_tree};

const MANIFEST: (&str, &str) = ("app/Cargo.toml", "[package]\nname = 'app'");

fn layers(files: &[(&str, &str)]) -> Outcome {
    let workspace = tempfile::tempdir().unwrap();
    write_tree(workspace.path(), files.iter().copied());
    Outcome::of(Command::new(repo_path("tests/layers")).arg(workspace.path()))
}

/// A crate in which `a` uses `b`.
fn with_b(b: &str) -> Outcome {
    let lib = ("app/src/lib.rs", "mod a; mod b; pub use a::{A as Exported};");
    layers(&[MANIFEST, lib, ("app/src/a.rs", "use crate::b::B;"), ("app/src/b.rs", b)])
}

#[test]
fn a_cycle_of_top_level_modules_fails_however_it_is_written() {
    for b in [
        "use crate::{a::{self, A}, b};",
        "use super::a::A;",
        "use crate::Exported;",
        "fn f() { let _ = '\"'; crate::a::f(\"\") }",
        "mod inner { use super::super::a; }",
        "#[cfg(test)] mod tests {} use crate::a;",
    ] {
        with_b(b).fails(1, "import cycle").fails(1, "app/src/b.rs:1: b uses a");
    }
}

#[test]
fn tests_comments_and_strings_make_no_cycle() {
    with_b("#[cfg(test)] mod tests { fn f() {} use crate::a; }").ok();
    with_b("#[cfg(test)] fn f<T, U>() { crate::a::f() }").ok();
    with_b("// crate::a\nconst S: &str = r#\"\" crate::a\"#;").ok();
}

#[test]
fn a_cycle_fails_among_sibling_directories_but_not_among_the_files_of_one() {
    let with_c = |c| {
        layers(&[
            MANIFEST,
            ("app/src/lib.rs", "mod top;"),
            ("app/src/top/mod.rs", "mod a; mod b;"),
            ("app/src/top/a/mod.rs", "mod c; mod d;"),
            ("app/src/top/a/c.rs", c),
            ("app/src/top/a/d.rs", "use super::c;"),
            ("app/src/top/b.rs", "mod e;"),
            ("app/src/top/b/e.rs", "use crate::top::a;"),
        ])
    };
    with_c("use super::d;").ok();
    with_c("use super::super::b;").fails(1, "top::a uses top::b");
}

#[test]
fn a_later_module_a_dependency_on_the_minion_and_a_path_attribute_fail() {
    layers(&[
        ("master/Cargo.toml", "[package]\nname = 'master'\n[dependencies]\napp = '1'"),
        ("master/src/lib.rs", "mod api; mod jobs; #[path = \"x.rs\"] mod other;"),
        ("master/src/api.rs", ""),
        ("master/src/jobs.rs", "use crate::api;"),
        ("app/Cargo.toml", "[package]\nname = 'app'\n[dependencies]\noutbox = '1'"),
        ("minion/outbox/Cargo.toml", "[package]\nname = 'outbox'"),
    ])
    .fails(1, "jobs uses api, which is later")
    .fails(1, "ORDER lists cluster, which is not a module")
    .fails(1, "master depends on outbox")
    .fails(1, "#[path] is not allowed");
}
