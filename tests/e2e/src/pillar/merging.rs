//! The settings that say how pillar files are merged.

use brine_harness::{Repository, Site, write_tree};
use serde_json::json;

#[test]
fn each_merging_setting_gives_salts_pillar() {
    let mut site = Site::masterless();
    let [base, dev] = ["pillar", "dev"].map(|name| site.fleet.dir().join(name));
    write_tree(
        &base,
        [
            ("top.sls", "base: {'*': [a, b]}"),
            ("a.sls", "app: {list: [1, x, {k: v}], a: 1}\nenv: base"),
            ("b.sls", "include: [c]\napp: {list: [x, 2, {k: v}]}\nwho: own"),
            ("c.sls", "app: {list: [3]}\nwho: included"),
        ],
    );
    write_tree(&dev, [("top.sls", "dev: {'*': [d]}"), ("d.sls", "env: dev")]);
    let (last, joined) = (json!(["x", 2, {"k": "v"}]), json!([1, "x", {"k": "v"}, 3, 2]));
    let strategy = "pillar_source_merging_strategy";
    for (settings, app, env, who) in [
        (json!({}), json!({"list": last, "a": 1}), "dev", "own"),
        (json!({"pillar_merge_lists": true}), json!({"list": joined, "a": 1}), "dev", "own"),
        (
            json!({strategy: "overwrite", "pillar_merge_lists": true}),
            json!({"list": last}),
            "dev",
            "own",
        ),
        (json!({strategy: "aggregate"}), json!({"list": last}), "dev", "own"),
        (
            json!({strategy: "none", "pillar_merge_lists": true}),
            json!({"list": last, "a": 1}),
            "base",
            "own",
        ),
        (
            json!({"pillar_includes_override_sls": true}),
            json!({"list": [3], "a": 1}),
            "dev",
            "included",
        ),
        (json!({"env_order": ["dev", "base"]}), json!({"list": last, "a": 1}), "base", "own"),
    ] {
        site.minion.configure(json!({
            "pillar_roots": {"base": [base], "dev": [dev]}, "pillar_mask_output": false, strategy: null,
            "pillar_merge_lists": null, "pillar_includes_override_sls": null, "env_order": null,
        }));
        site.minion.configure(settings.clone());
        let expected = json!({"app": app, "env": env, "who": who});
        assert_eq!(site.minion.answer(&["--local", "pillar.items"]), expected, "{settings}");
    }
}

#[test]
fn ext_pillar_first_lets_pillar_roots_see_and_extend_the_data_from_git() {
    let mut site = Site::with_master();
    let repository = Repository::new(&site.fleet, "git-pillar");
    repository.commit(&[("top.sls", "base: {'*': [a]}"), ("a.sls", "who: git\nlist: [a]")]);
    site.fleet.write("pillar/data.sls", "who: roots over {{ pillar.who }}\nlist: [b]");
    let master = site.master.as_mut().unwrap();
    master.configure(json!({
        "ext_pillar": [{"git": [format!("main {}", repository.url())]}], "git_pillar_base": "main",
        "ext_pillar_first": true, "pillar_merge_lists": true,
    }));
    master.restart();
    let items = site.call(&["--out=json", "pillar.items", "unmask=True"]).ok().json();
    assert_eq!(items["local"], json!({"who": "roots over git", "list": ["a", "b"]}));
}
