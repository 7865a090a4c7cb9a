//! The wheel's functions.

use super::*;

fn lowstate(fun: &str, kwarg: Value) -> Value {
    json!({"client": "wheel", "fun": fun, "kwarg": kwarg})
}

#[track_caller]
fn wheel(api: &Api, fun: &str, kwarg: Value) -> Value {
    let mut answer = api.call(lowstate(fun, kwarg)).returned();
    assert_eq!(answer["data"]["success"], true, "{answer}");
    answer["data"]["return"].take()
}

#[test]
fn the_wheel_manages_keys_and_shows_no_secret() {
    let fleet = Fleet::new();
    let mut users = users();
    let web_keys = json!({"key.accept": {"kwargs": {"match": "web.*"}}});
    users["porter"] = json!([{"@wheel": [web_keys, "minions.connected", "config.values"]}, {"web*": ["test.ping"]}]);
    let settings = json!({
        "auto_accept": false, "nodegroups": {"dbs": "L@db1"}, "mistyped_pasword": "hush-1",
        "api": {"webhooks": {"ci": {"gitlab_token": "hush-2"}}},
        "saltgui_templates": {"fetch": {"command": "cp.get_url https://me:hush-3@host/a /a"}},
        "saltgui_public_pillars": ["public.*"],
    });
    let master = fleet.api_master("m1", users, settings);
    let (admin, porter) = (Api::of(&master).login("admin"), Api::of(&master).login("porter"));
    let _minions = ["web1", "db1", "*"].map(|id| {
        let mut minion = fleet.prepare_minion(id, &[&master], json!({}));
        minion.start();
        minion
    });
    let pending = || wheel(&admin, "key.list", json!({"match": "pre"}));
    wait_until("the keys", || pending() == json!({"minions_pre": ["*", "db1", "web1"]}));

    let ambiguous = admin.call(lowstate("key.delete", json!({"match": "*"})));
    assert!(ambiguous.body.contains("both a pattern and the id"), "{ambiguous:?}");
    assert_eq!(porter.call(lowstate("key.accept", json!({"match": "web1,db1"}))).status, 401);
    assert_eq!(
        wheel(&porter, "key.accept", json!({"match": "web*"})),
        json!({"minions": ["web1"]})
    );
    let rejected = wheel(&admin, "key.reject_dict", json!({"match": {"minions_pre": ["*"]}}));
    assert_eq!(rejected, json!({"minions_rejected": ["*"]}));
    wheel(&admin, "key.accept", json!({"match": ["db1"], "include_denied": true}));
    let expected = json!({
        "minions": ["db1", "web1"], "minions_denied": [], "minions_pre": [], "minions_rejected": ["*"],
        "local": ["master.pub"],
    });
    assert_eq!(wheel(&admin, "key.list_all", json!({})), expected);
    for (fun, flag) in [("key.finger", "-f"), ("key.print", "-p")] {
        let of_command = master.key(&["--out=json", flag, "*1"]).ok().json();
        assert_eq!(wheel(&admin, fun, json!({"match": "*1"})), of_command);
    }
    let of_master = master.key(&["--out=json", "-f", "master.pub"]).ok().json();
    assert_eq!(wheel(&admin, "key.finger_master", json!({})), of_master);

    let pair = wheel(&admin, "key.gen_accept", json!({"id_": "web2"}));
    assert_eq!(wheel(&admin, "key.gen_accept", json!({"id_": "web2"})), json!({}));
    let replaced = wheel(&admin, "key.gen_accept", json!({"id_": "web2", "force": true}));
    let mut seeded = fleet.prepare_minion("web2", &[&master], json!({}));
    fs::create_dir_all(seeded.pki_dir()).unwrap();
    let file = seeded.pki_dir().join("minion.pem");
    fs::write(&file, replaced["priv"].as_str().unwrap()).unwrap();
    fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    seeded.start();
    let connected = |api| wheel(api, "minions.connected", json!({}));
    wait_until("all three", || connected(&admin) == json!(["db1", "web1", "web2"]));
    wait_until("the user's two", || connected(&porter) == json!(["web1", "web2"]));
    // Otherwise it could be pending again before the answer lists what remains.
    seeded.kill();
    assert_eq!(wheel(&admin, "key.delete", json!({"match": "web2"})), json!({}));

    let values = wheel(&admin, "config.values", json!({}));
    assert_eq!((&values["id"], &values["nodegroups"]), (&json!("m1"), &json!({"dbs": "L@db1"})));
    assert_eq!(values["saltgui_public_pillars"], json!(["public.*"]));
    assert_eq!(values["saltgui_templates"]["fetch"]["command"], "cp.get_url https://host/a /a");
    assert!(wheel(&porter, "config.values", json!({}))["nodegroups"].is_null());
    assert!(!master.log().contains("saltgui_"), "{}", master.log());
    let events = master.events("salt/wheel/*");
    assert!(events.iter().any(|(tag, it)| tag.ends_with("/ret") && it["user"] == "porter"));
    let shown = format!("{values} {events:?} {}", master.answer(&["audit.list"]));
    let secret_key = pair["priv"].as_str().unwrap().lines().last().unwrap();
    assert!(!shown.contains("hush") && !shown.contains(secret_key), "{shown}");
    assert!(!values.to_string().contains("junior"));
}
