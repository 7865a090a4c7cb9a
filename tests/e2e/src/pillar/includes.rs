//! Includes: the order in which they are merged, and the memory that they take.

use super::*;

const CAP: u64 = 128 << 20;

/// A masterless minion whose pillar has these files, and selects `s*`.
fn minion_of(fleet: &Fleet, files: impl IntoIterator<Item = (String, String)>) -> Minion {
    let (root, top) = (fleet.dir().join("pillar"), ("top.sls".into(), "base: {'*': [s*]}".into()));
    write_tree(&root, files.into_iter().chain([top]));
    let settings = json!({"pillar_roots": {"base": [root]}, "pillar_mask_output": false});
    fleet.prepare_minion("a", &[], settings)
}

/// 125 KB of keys, each prefixed by `indent`.
fn table(indent: &str) -> String {
    (0..4000).map(|n| format!("{indent}key{n:04}: value-of-the-key-{n:04}\n")).collect()
}

fn many(count: usize, text: impl Fn(usize) -> String) -> impl Iterator<Item = (String, String)> {
    (0..count).map(move |n| (format!("s{n:04}.sls"), text(n)))
}

#[test]
fn a_file_that_hundreds_include_is_in_memory_once() {
    let fleet = Fleet::with_memory_cap(CAP);
    let own = |n| format!("include: [common]\nown{n}: 1\nkey0000: {n}\nnested: {{key{n:04}: {n}}}");
    let common = ("common.sls".into(), format!("{}nested:\n{}", table(""), table("  ")));
    let minion = minion_of(&fleet, many(400, own).chain([common]));
    let master = fleet.master("m1", json!({"pillar_roots": minion.setting("pillar_roots")}));
    let local = minion.answer(&["--local", "pillar.items"]);
    assert!(master.answer(&["pillar.show_pillar", "a"]) == local);
    assert_eq!(local.as_object().unwrap().len(), 4401);
    assert_eq!([&local["key0000"], &local["nested"]["key0399"]], [399, 399]);
    assert_eq!(local["nested"]["key0398"], "value-of-the-key-0398");
}

#[test]
fn a_file_that_is_rendered_anew_for_each_include_is_freed() {
    let fleet = Fleet::with_memory_cap(CAP);
    let own = |n| format!("include: [{{common: {{defaults: {{n: {n}}}}}}}]");
    let common = ("common.sls".into(), "own{{ n }}: 1\ntext: {{ n }}{{ 'x' * 500000 }}".into());
    let minion = minion_of(&fleet, many(300, own).chain([common]));
    let pillar = minion.answer(&["--local", "pillar.items"]);
    assert_eq!(pillar.as_object().unwrap().len(), 301);
    assert!(pillar["text"].as_str().unwrap().starts_with("299x"));
}

#[test]
fn a_pillar_that_includes_make_too_large_is_refused_before_it_is_built() {
    let fleet = Fleet::with_memory_cap(CAP);
    let own = |n| format!("include: [{{common: {{key: copy{n}}}}}]");
    let minion = minion_of(&fleet, many(4000, own).chain([("common.sls".into(), table(""))]));
    minion.call(&["--local", "pillar.items"]).fails(1, "larger than the limit of 64 MiB");
}

/// The expected values were recorded from Salt.
#[test]
fn includes_are_merged_in_salts_order() {
    let (base, middle) = (("base", "v: base"), ("middle", "include: [base]"));
    let cases: &[(&[(&str, &str)], Value)] = &[
        (&[("s1", "include: [base]\nv: one"), ("s2", "include: [base]"), base], json!("base")),
        (
            &[("s1", "include: [middle]\nv: one"), ("s2", "include: [middle]"), middle, base],
            json!("one"),
        ),
        (
            &[
                ("s1", "include: [u*]"),
                ("u1", "include: [base]\nv: one"),
                ("u2", "include: [base]"),
                base,
            ],
            json!("one"),
        ),
        (
            &[("s1", "v: {a: 1}"), ("s2", "include: [base]\nv: {b: 2}"), base],
            json!({"a": 1, "b": 2}),
        ),
    ];
    for (files, expected) in cases {
        let fleet = Fleet::new();
        let minion = minion_of(
            &fleet,
            files.iter().map(|(sls, text)| (format!("{sls}.sls"), text.to_string())),
        );
        assert_eq!(&minion.answer(&["--local", "pillar.get", "v"]), expected, "{files:?}");
    }
}
