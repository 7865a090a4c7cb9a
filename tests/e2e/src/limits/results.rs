//! Limits on returns, rendered templates and pillars.

use super::*;

const LARGEST: usize = 64 * MIB;

/// Asserts the status without showing 64 MiB of output.
#[track_caller]
fn output(outcome: Outcome) -> String {
    assert_eq!(outcome.code, 0, "{:.300}{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}

#[test]
fn a_return_is_limited_to_64_mib() {
    let fleet = Fleet::with_memory_cap(LARGE_CAP);
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({}));
    // Each piece differs from the next, and JSON adds two quotes.
    let text = String::from_iter((0..1024).map(|n| format!("{n:04}").repeat(16 << 10)));
    let read = |bytes: usize| {
        let path = fleet.write("text", &text[..bytes - 2]);
        master.brine(&["--timeout=60", "--out=json", "a", "file.read", path.to_str().unwrap()])
    };
    read(LARGEST + 1).fails(1, "67108865 bytes, and the limit is 64 MiB");
    assert!(output(read(LARGEST)).split('"').nth(3) == Some(&text[..LARGEST - 2]));
    master.brine(&["a", "cmd.run", "yes"]).fails(1, "the limit of 64 MiB");
    wait_for_ping(&master, "a");
}

#[test]
fn a_drivers_return_is_limited_to_64_levels() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let script = r#"while read -r line; do number=${line#*'"number":'}
        echo "{\"number\": ${number%%,*}, \"return\": $(cat "$0")}"; done"#;
    let driver = json!(["sh", "-c", script, fleet.dir().join("return")]);
    let source = json!({"file": fleet.write("vms", "id\nvm\n"), "driver": driver});
    let _minion = fleet.minion("a", &[&master], json!({"resource_sources": {"vm": source}}));
    master.wait_for_count(json!({"vm": 1}));
    for levels in [65, 100, 1000] {
        fleet.write("return", nested(levels));
        master.brine(&["vm", "vm.show"]).fails(1, "64 levels");
    }
    fleet.write("return", nested(64));
    assert_eq!(master.job(&["vm", "vm.show"])["vm"].to_string(), nested(64));
}

#[test]
fn a_rendered_template_is_limited_to_64_mib() {
    let fleet = Fleet::with_memory_cap(LARGE_CAP);
    let (states, file) = (fleet.dir().join("states"), fleet.dir().join("file"));
    let minion = fleet.prepare_minion("a", &[], json!({"file_roots": {"base": [states]}}));
    let apply = |end: &str| {
        let sls = format!("{file:?}: {{file.managed: [source: 'salt://t', template: jinja]}}");
        let template =
            format!("{{% for _ in range(1024) %}}{}{{% endfor %}}{end}", "x".repeat(64 << 10));
        write_tree(&states, [("main.sls", sls), ("t", template)]);
        minion.call(&["--local", "state.apply", "main"])
    };
    apply("").ok();
    apply("x").fails(1, "the limit of 64 MiB");
    assert_eq!(file.metadata().unwrap().len(), LARGEST as u64);
}

#[test]
fn a_pillar_is_limited_to_64_mib_and_64_levels() {
    let fleet = Fleet::with_memory_cap(LARGE_CAP);
    let root = fleet.dir().join("pillar");
    let top = "base: {a: [app], b: []}";
    write_tree(&root, [("top.sls", top)]);
    let master = fleet.master("m1", json!({"pillar_roots": {"base": [root]}}));
    let [a, b] = ["a", "b"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    let keys = |app: String| {
        write_tree(&root, [("top.sls", top), ("app.sls", &app)]);
        a.call(&["--timeout=60", "--out=json", "pillar.keys"])
    };
    // As JSON it is `{"a":["TEXT",...],"z":"END"}`.
    let large = |bytes: usize| {
        let (text, end) = ("x".repeat((64 << 10) - 3), "x".repeat(bytes - 1023 * (64 << 10) - 14));
        format!("a: [&t {text}{}]\nz: {end}", ", *t".repeat(1022))
    };
    let deep = |levels: usize| format!("a: {}\nz:", nested(levels - 1));
    for (under, over, message) in [
        (large(LARGEST), large(LARGEST + 1), "the limit of 64 MiB"),
        (deep(64), deep(65), "64 levels"),
    ] {
        assert_eq!(keys(under).ok().json()["local"], json!(["a", "z"]));
        assert_eq!(keys(over).code, 1);
        master.wait_for_log(message);
        b.call(&["--timeout=60", "pillar.keys"]).ok();
    }
}
