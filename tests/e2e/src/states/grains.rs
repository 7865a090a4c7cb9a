//! The states and functions that edit grains.

use brine_harness::Site;
use serde_json::json;

#[test]
fn grains_are_added_to_and_removed() {
    let site = Site::masterless();
    let answer = |words: &[&str]| site.minion.answer(&[&["--local"], words].concat());
    answer(&[
        "grains.setvals",
        "{roles: [a, b], one: x, old: 1, gone: {a: 1}, mixed: [k, {m: 1}]}",
    ]);
    let sls = "more: {grains.append: [name: roles, value: c]}
less: {grains.list_absent: [name: roles, value: [a, z]]}
one: {grains.append: [value: w, convert: True]}
old: grains.absent
gone: {grains.absent: [destructive: True, force: True]}
deep: {grains.present: [name: mixed/k, delimiter: /, value: 2]}
new: {grains.list_present: [value: v]}";
    let all = |word: &str| {
        ["more", "less", "one", "old", "gone", "deep", "new"]
            .map(|id| format!("{id}:{word}"))
            .join(" ")
    };
    site.apply(sls, &["test=True"]).assert_summary(&all("would"));
    let applied = site.apply(sls, &[]).assert_summary(&all("changed"));
    assert_eq!(
        json!(["more", "less", "old", "gone", "new"].map(|id| &applied.result(id)["changes"])),
        json!([{"added": "c"}, {"deleted": ["a"]}, {"grain": "old", "value": null}, {"deleted": "gone"}, {"new": {"new": ["v"]}}])
    );
    site.apply(sls, &[]).assert_summary(&all("ok"));
    assert_eq!(
        answer(&["grains.item", "roles", "one", "old", "gone", "mixed"]),
        json!({"roles": ["b", "c"], "one": ["x", "w"], "old": null, "gone": "", "mixed": [{"k": 2}, {"m": 1}]})
    );
    let refused = "old: grains.exists\ngone: grains.exists\nroles: grains.absent\nnone: {grains.append: [value: 1]}
kernel: {grains.absent: [destructive: True]}";
    site.apply(refused, &[])
        .assert_summary("old:ok gone:failed roles:failed none:failed kernel:failed");

    for (words, expected) in [
        (&["grains.append", "app:ports", "[1, 2]"][..], json!({"app": {"ports": [1, 2]}})),
        (&["grains.append", "app:ports", "2"], json!("2 is already in the list app:ports")),
        (&["grains.remove", "app:ports", "1"], json!({"app": {"ports": [2]}})),
        (&["grains.equals", "app:ports:0", "2"], json!(true)),
        (&["grains.has_value", "old"], json!(true)),
        (
            &["grains.delkey", "mixed:m"],
            json!({"comment": "", "changes": {"mixed": [{"k": 2}]}, "result": true}),
        ),
    ] {
        assert_eq!(answer(words), expected, "{words:?}");
    }
    site.call(&["grains.append", "kernel", "x"]).fails(1, "not a list");
    assert_eq!(answer(&["grains.items", "sanitize=True"])["host"], "MINION");
}
