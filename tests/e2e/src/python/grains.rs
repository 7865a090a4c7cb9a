//! `_grains`: their precedence, and when targets, top files and pillar see them.

use brine_harness::{Site, StateRun};
use serde_json::json;

use super::restart;

const ROLE: &str = "
import os, time
def role():
    if os.path.exists('@ROOT@/hang'):
        time.sleep(600)
    return {'role': 'db', 'os': 'Mine', 'rack': 'module'}
";

#[test]
fn a_run_sees_the_grains_that_it_syncs_and_a_failure_does_not_change_them() {
    let mut site = Site::with_master();
    let app =
        "a: {test.show_notification: [text: {{ pillar.word }} {{ grains.os }} {{ grains.rack }}]}";
    let top = "base: {'G@role:db': [app]}";
    site.set_files(&[("_grains/role.py", ROLE), ("top.sls", top), ("app.sls", app)]);
    site.fleet.write("pillar/data.sls", "word: {{ grains.role }}");
    site.minion.configure(json!({"grains": {"rack": "setting"}, "custom_grains_timeout": 3}));
    restart(&mut site);
    let apply = |site: &Site| {
        let outcome = site.master.as_ref().unwrap().brine(&[
            "--static",
            "--out=json",
            Site::ID,
            "state.apply",
        ]);
        StateRun::new(&outcome.json()[Site::ID], outcome).assert_summary("a:ok")
    };
    let targeted =
        |site: &Site| site.master.as_ref().unwrap().job(&["-G", "role:db", "grains.get", "os"]);
    assert_eq!(apply(&site).result("a")["comment"], "db Mine setting");
    assert_eq!(targeted(&site), json!({Site::ID: "Mine"}));

    site.fleet.write("work/hang", "");
    restart(&mut site);
    assert_eq!(targeted(&site), json!({Site::ID: "Mine"}));
    let run = apply(&site);
    assert!(run.result("a")["warnings"].to_string().contains("_grains/role.py"), "{run:?}");

    site.set_files(&[("_grains/role.py", "def role():\n    return {'role': 'web'}")]);
    site.call(&["saltutil.sync_grains"]).ok();
    let found =
        site.master.as_ref().unwrap().job(&["-G", "role:web", "pillar.get", "word", "unmask=True"]);
    assert_eq!(found, json!({Site::ID: "web"}));
    site.set_files(&[]);
    site.call(&["saltutil.sync_all"]).ok();
    assert_eq!(site.minion.answer(&["--local", "grains.get", "role"]), "");
}

#[test]
fn a_call_runs_the_grains_anew_and_so_does_reload_grains() {
    let site = Site::masterless();
    let module = "import salt.modules.cmdmod\ndef mark():\n    \
        return {'mark': salt.modules.cmdmod._run_quiet('ls @ROOT@')}";
    site.set_files(&[("_grains/mark.py", module)]);
    let sls = "a: {file.touch: [name: @ROOT@/made, reload_grains: true]}\n\
        b: {test.show_notification: [text: '__slot__:salt:grains.get(mark)']}";
    assert_eq!(site.apply(sls, &[]).result("b")["comment"], "made");
    site.fleet.write("work/more", "");
    assert_eq!(site.minion.answer(&["--local", "grains.get", "mark"]), "made\nmore");
}

#[test]
fn grains_deep_merge_joins_the_maps_of_every_source() {
    let mut site = Site::masterless();
    let module = "def a():\n    return {'site': {'a': 1, 'both': [1]}, 'ip4_interfaces': {'x': []}}\n\
        def b():\n    return {'site': {'b': 2}}";
    site.set_files(&[("_grains/site.py", module)]);
    site.minion.configure(json!({"grains_deep_merge": true, "grains": {"site": {"both": [3]}}}));
    site.call(&["saltutil.sync_grains"]).ok();
    let grains = site.minion.answer(&["--local", "grains.items"]);
    assert_eq!(grains["site"], json!({"a": 1, "both": [3], "b": 2}));
    let interfaces = &grains["ip4_interfaces"];
    assert_eq!(json!([interfaces["x"], interfaces["lo"][0]]), json!([[], "127.0.0.1"]));
}
