//! `mine_functions` in pillar.

use brine_harness::Site;

use super::*;

fn entries(site: &Site, names: &str) -> Value {
    let found = site.call(&["--out=json", "mine.get", "*", &format!("[{names}]")]).ok().json();
    let found = found["local"].as_object().unwrap().iter();
    found.map(|(name, by_id)| (name.clone(), by_id[Site::ID].clone())).collect()
}

#[test]
fn an_update_runs_the_pillars_functions_and_a_setting_overrides_one_of_the_same_name() {
    for mut site in [Site::masterless(), Site::with_master()] {
        site.minion.configure(json!({"mine_functions": {"both": echo("setting")}}));
        let listed = json!([{"mine_function": "test.echo", "text": "listed"}]);
        site.set_pillar(&json!({"mine_functions": {"both": echo("pillar"), "own": listed}}));
        site.call(&["mine.update", "clear=True"]).ok();
        assert_eq!(entries(&site, "both, own"), json!({"both": "setting", "own": "listed"}));

        let overrides = format!("pillar={}", json!({"mine_functions": {"run": echo("given")}}));
        site.apply("a: {module.run: [mine.update: []]}", &[&overrides]).assert_summary("a:changed");
        assert_eq!(entries(&site, "run"), json!({"run": "given"}));

        site.fleet.write("pillar/data.sls", "{{ typo }}");
        site.minion.configure(json!({"mine_functions": {"both": echo("later")}}));
        site.call(&["mine.update", "clear=True"]).fails(1, "there is no pillar");
        assert_eq!(entries(&site, "both, own"), json!({"both": "later", "own": "listed"}));
    }
}

#[test]
fn the_daemon_follows_the_pillar_and_a_wrong_entry_stops_no_other() {
    let mut site = Site::with_master();
    site.set_pillar(&json!({"mine_functions": {"word": echo("first")}}));
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    wait_for_mine(master, Site::ID, "word", json!({Site::ID: "first"}));

    let wrong = json!({"mine_function": "s3cret.typo"});
    site.set_pillar(&json!({"mine_functions": {"bad": wrong, "odd": 1, "word": echo("second")}}));
    master.job(&[Site::ID, "saltutil.refresh_pillar"]);
    wait_for_mine(master, Site::ID, "word", json!({Site::ID: "second"}));
    site.minion.wait_for_log("`bad` in pillar was not updated");
    assert!(!site.minion.log().contains("s3cret"));
    master.brine(&[Site::ID, "mine.update"]).fails(1, "s3cret.typo").fails(1, "`odd` was not");

    site.set_pillar(&json!({"mine_functions": "word"}));
    site.call(&["mine.update"]).fails(1, "`mine_functions` in pillar is not a map");
}

#[test]
fn send_resolves_an_alias_with_its_arguments_and_allowed_readers() {
    let mut site = Site::with_master();
    site.minion.configure(json!({"mine_functions": {"set": echo("setting")}}));
    let hidden = json!([{"mine_function": "test.echo"}, "s", {"allow_tgt": "nobody"}]);
    site.set_pillar(&json!({"mine_functions": {"word": echo("pillar"), "hidden": hidden}}));
    ["set", "word", "hidden"].iter().for_each(|name| drop(site.call(&["mine.send", name]).ok()));
    assert_eq!(entries(&site, "set, word, hidden"), json!({"set": "setting", "word": "pillar"}));
    site.call(&["mine.send", "word", "text=given"]).ok();
    site.call(&["mine.send", "hidden", "open", "allow_tgt=*"]).ok();
    assert_eq!(entries(&site, "word, hidden"), json!({"hidden": "open", "word": "given"}));
    site.call(&["mine.send", "test.pong"]).fails(1, "Did you mean test.ping?");
}

#[test]
fn a_minion_with_local_files_and_no_master_has_a_mine_of_its_own() {
    let mut site = Site::masterless();
    site.minion.configure(json!({"file_client": "local", "master": null}));
    site.set_pillar(&json!({"mine_functions": {"word": echo("w")}}));
    site.minion.answer(&["mine.update"]);
    assert_eq!(site.minion.answer(&["mine.get", "*", "word"]), json!({Site::ID: "w"}));
}
