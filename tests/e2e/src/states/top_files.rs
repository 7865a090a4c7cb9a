//! The settings for top files, and malformed targets.

use brine_harness::{Site, write_tree};
use serde_json::{Value, json};

#[test]
fn top_files_are_combined_as_the_settings_say_and_a_masters_settings_reach_its_minions() {
    let mut site = Site::with_master();
    let [base, dev, qa] = ["states", "dev", "qa"].map(|name| site.fleet.dir().join(name));
    let top = "base: {'*': [b]}\ndev: {'*': [d1]}\nqa: {'*': [q1]}";
    write_tree(&base, [("top.sls", top), ("tops/all.sls", "qa: {'*': [moved]}")]);
    write_tree(&dev, [("top.sls", "dev: {'*': [d2, d1]}\nqa: {'*': [q2]}")]);
    write_tree(&qa, [("q1.sls", "")]);
    let configured = |settings: &Value| {
        let mut all = json!({
            "file_roots": {"base": [base], "dev": [dev], "qa": [qa]}, "pillar_roots": {},
            "top_file_merging_strategy": null, "env_order": null, "default_top": null,
            "state_top_saltenv": null, "state_top": null,
        });
        all.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        all
    };
    let strategy = "top_file_merging_strategy";
    let cases = [
        (json!({}), json!({"base": ["b"], "dev": ["d1"], "qa": ["q1"]})),
        (json!({"env_order": ["dev", "gone"]}), json!({"dev": ["d2", "d1"]})),
        (json!({"state_top_saltenv": "dev"}), json!({"dev": ["d2", "d1"], "qa": ["q2"]})),
        (json!({"state_top": "salt://tops/all.sls"}), json!({"qa": ["moved"]})),
        (json!({strategy: "same"}), json!({"base": ["b"], "dev": ["d2", "d1"], "qa": ["q1"]})),
        (
            json!({strategy: "same", "default_top": "dev"}),
            json!({"base": ["b"], "dev": ["d2", "d1"], "qa": ["q2"]}),
        ),
        (
            json!({strategy: "merge_all", "env_order": ["dev", "base"]}),
            json!({"base": ["b"], "dev": ["d2", "d1"], "qa": ["q2", "q1"]}),
        ),
    ];
    for (settings, expected) in &cases {
        site.minion.configure(configured(settings));
        assert_eq!(site.minion.answer(&["--local", "state.show_top"]), *expected, "{settings}");
    }
    let master = site.master.as_mut().unwrap();
    master.configure(configured(&cases[5].0));
    master.restart();
    assert_eq!(site.call(&["--out=json", "state.show_top"]).ok().json()["local"], cases[5].1);

    site.minion.configure(json!({"state_top": "../top.sls"}));
    site.call(&["test.ping"]).fails(1, "state_top: the path");
}

#[test]
fn a_malformed_target_fails_only_a_minion_that_it_could_select() {
    let site = Site::masterless();
    let top = |target: &str| format!("base:\n  '*': [data]\n  '{target}': [other]");
    for (target, could_select) in [
        ("db* and G@role", false),
        ("not web* and ( G@os:Amazon Linux or E@( )", false),
        ("web* and not G@role", true),
        ("db* or N@undefined", true),
    ] {
        site.set_pillar(&json!({}));
        site.set_files(&[("top.sls", &top(target)), ("data.sls", "a: test.nop")]);
        let (highstate, check) = (site.call(&["state.apply"]), site.call(&["state.check"]));
        site.fleet.write("pillar/top.sls", top(target));
        let pillar = site.call(&["pillar.items"]);
        assert!(could_select || check.stdout.contains("top.sls:3"), "{check:#?}");
        for outcome in [highstate, check, pillar] {
            if could_select {
                outcome.fails(1, "malformed")
            } else {
                outcome.ok()
            };
        }
    }
}
