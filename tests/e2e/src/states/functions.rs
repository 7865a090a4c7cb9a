//! The `state.*` functions other than `state.apply`, and their options.

use brine_harness::{Site, wait_until};
use serde_json::json;

const TREE: &[(&str, &str)] = &[
    ("top.sls", "base: {'*': [app.web, db]}"),
    ("other.sls", "base: {'*': [db]}"),
    (
        "app/web.sls",
        "web: {cmd.run: [name: touch @ROOT@/ran]}\nafter: {test.nop: [require: [web]]}",
    ),
    ("db/init.sls", "db: test.nop"),
    ("map.jinja", "{% set id = 'imported' %}"),
];

#[test]
fn disabled_highstates_files_and_functions_do_not_run_until_they_are_enabled() {
    let mut site = Site::with_master();
    site.set_files(TREE);
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    master.wait_for_answer(&["manage.up"], |up| up[0] == Site::ID);
    let job = |call: &[&str]| master.job(&[&["*"], call].concat())[Site::ID].take();

    job(&["state.disable", "highstate,app.*"]);
    let again = site.minion.answer(&["state.disable", "[highstate, cmd.r*]"]);
    assert_eq!(
        again["msg"],
        "Info: highstate state already disabled.\nInfo: cmd.r* state disabled."
    );
    assert_eq!(job(&["state.list_disabled"]), json!(["highstate", "app.*", "cmd.r*"]));
    site.call(&["state.apply"]).fails(1, "state.enable highstate");
    master.brine(&["*", "state.apply", "db,app.web"]).fails(1, "state.enable app.*");
    job(&["state.enable", "highstate,app.*"]);
    site.run(&["state.apply"]).assert_summary("web:failed after:failed db:ok");
    assert_eq!(site.read("ran"), None);
    job(&["state.enable", "cmd.r*"]);
    site.run(&["state.apply"]).assert_summary("web:changed after:ok db:ok");

    master.brine(&["--async", "*", "state.single", "cmd.run", "sleep 600"]).ok();
    wait_until("the run", || job(&["state.running"]) != json!([]));
    let running = site.minion.answer(&["saltutil.is_running", "state.*"]);
    assert_eq!(job(&["saltutil.is_running", "salt*"]), json!([]));
    job(&["saltutil.kill_job", running[0]["jid"].as_str().unwrap()]);
}

#[test]
fn states_come_from_data_text_files_and_other_top_files_with_salts_options() {
    let site = Site::masterless();
    site.set_files(TREE);
    let answer = |call: &[&str]| site.minion.answer(&[&["--local"], call].concat());
    let text = "{% from 'map.jinja' import id %}\ninclude: [db]\n{{ id }}: test.nop";
    let file = site.root.join("local");
    std::fs::write(file.with_extension("sls"), text).unwrap();
    let high = answer(&["state.show_sls", "app.web"]).to_string();
    for (call, summary) in [
        (&["state.top", "other.sls"][..], "db:ok"),
        (&["state.template", file.to_str().unwrap()], "db:ok imported:ok"),
        (&["state.template_str", text], "db:ok imported:ok"),
        (&["state.high", &high, "True"], "web:would after:ok"),
        (&["state.sls", "app.web,db", "True", "db"], "web:would after:ok"),
        (&["state.highstate", "whitelist=db", "sync_mods=all", "pillar_enc=None"], "db:ok"),
        (&["state.apply", "mock=True"], "web:ok after:ok db:ok"),
        (&["state.test", "terse=True"], "web:would"),
    ] {
        site.run(call).assert_summary(summary);
    }
    site.call(&["state.sls", "app.web", "db"]).fails(1, "separate names with commas");
    site.call(&["state.apply", "force=True"]).fails(1, "`force` is not supported");
    assert_eq!(site.read("ran"), None);

    let low = answer(&["state.low", "{state: cmd, fun: run, name: echo $A, env: {A: b}}"]);
    assert_eq!(low["changes"]["stdout"], "b");
    let low = answer(&["state.low", "{state: test, fun: nop, name: a}", "terse=True"]);
    assert_eq!((&low["result"], low.get("__sls__")), (&json!(true), Some(&json!(null))));
    assert_eq!(answer(&["state.show_states"]), json!(["app.web", "db"]));
    assert_eq!(answer(&["state.show_state_usage"])["base"]["unused"], json!(["other", "top"]));
    let has_ids = |ids| site.call(&["--out=json", "state.id_exists", ids, "app.web"]).json();
    assert_eq!(["web,after", "web,db"].map(|ids| has_ids(ids)["local"] == true), [true, false]);
    let sls = "{% for name in ['db', 'app.*', 'db,gone'] if salt['state.sls_exists'](name) %}
'has {{ name }}': test.nop
{% endfor %}";
    site.apply(sls, &[]).assert_summary("has db:ok has app.*:ok");

    let watching = "a: test.succeed_with_changes\nb: {test.nop: [watch: [a]]}\nc: test.nop";
    let run = site.apply(watching, &[]);
    assert_eq!(
        ["a", "b", "c"].map(|id| run.result(id)["__run_num__"].as_u64()),
        [0, 2, 3].map(Some)
    );
}
