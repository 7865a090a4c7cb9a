//! The bodies, shapes and statuses of Salt 3008.4's `rest_cherrypy`.

use std::process::Command;

use brine_harness::{Api, Fleet, Outcome, wait_until};
use serde_json::{Value, json};

use super::{local, master};

fn with(mut lowstate: Value, more: Value) -> Value {
    more.as_object().unwrap().iter().for_each(|(name, value)| lowstate[name] = value.clone());
    lowstate
}

#[test]
fn each_client_answers_in_the_shape_of_salt_api() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({}));
    let _web = fleet.minion("web1", &[&master], json!({}));
    let mut db = fleet.minion("db1", &[&master], json!({}));
    let admin = Api::of(&master).login("admin");
    let ping = |more: Value| admin.call(with(local("*", "test.ping"), more));

    assert_eq!(ping(json!({})).ok().json(), json!({"return": [{"web1": true, "db1": true}]}));
    assert_eq!(ping(json!({"tgt": "none"})).ok().json(), json!({"return": [{}]}));
    let full = ping(json!({"tgt": ["web1"], "tgt_type": "list", "full_return": true})).returned();
    assert_eq!(full, json!({"web1": {"ret": true, "retcode": 0, "jid": full["web1"]["jid"]}}));
    let arguments =
        json!({"tgt": "web1", "fun": "test.arg", "arg": ["1", "a=2"], "kwarg": {"b": "3"}});
    let echoed = &ping(arguments).returned()["web1"];
    assert_eq!(echoed["args"], json!(["1"]));
    assert_eq!((&echoed["kwargs"]["a"], &echoed["kwargs"]["b"]), (&json!(2), &json!("3")));
    let compound = json!({"tgt": "web1", "fun": ["test.ping", "test.echo"], "arg": [[], ["x"]]});
    assert_eq!(ping(compound).returned(), json!({"web1": {"test.ping": true, "test.echo": "x"}}));
    let batch = ping(json!({"client": "local_batch", "batch": 1})).ok().json()["return"].take();
    let (web, other) = (json!({"web1": true}), json!({"db1": true}));
    assert!(batch == json!([web, other]) || batch == json!([other, web]), "{batch}");
    let subset = ping(json!({"client": "local_subset", "subset": 1})).returned();
    assert!(subset == web || subset == other, "{subset}");

    let started = admin.post("/minions", &json!([{"tgt": "web*", "fun": "test.ping"}]));
    let jid = started.json()["return"][0]["jid"].as_str().unwrap().to_owned();
    let link = format!("/jobs/{jid}");
    let expected = json!({"return": [{"jid": jid, "minions": ["web1"]}], "_links": {"jobs": [{"href": link}]}});
    assert_eq!((started.status, started.json()), (202, expected));
    wait_until("the return", || admin.get(&link).returned() == web);
    assert_eq!(admin.get(&link).json()["info"][0]["User"], "admin");
    assert_eq!(admin.get("/jobs/").returned()[&jid]["Function"], "test.ping");
    let unknown = admin.get("/jobs/20200101000000000000").ok().json();
    assert_eq!((&unknown["info"][0]["Result"], &unknown["return"]), (&json!({}), &json!([{}])));
    assert_eq!(admin.get("/minions/web1").returned()["web1"]["id"], "web1");

    let up = json!({"client": "runner", "fun": "manage.up", "tgt": "web*"});
    assert_eq!(admin.call(up.clone()).returned(), json!(["web1"]));
    let full = admin.call(with(up.clone(), json!({"full_return": true}))).returned();
    let run = full["data"]["jid"].as_str().unwrap();
    let data = json!({"fun": "runner.manage.up", "jid": run, "user": "admin", "return": ["web1"], "success": true});
    assert_eq!(full, json!({"tag": format!("salt/run/{run}/ret"), "data": data}));
    let started = admin.call(with(up, json!({"client": "runner_async"}))).returned();
    let link = format!("/jobs/{}", started["jid"].as_str().unwrap());
    wait_until("the runner", || {
        admin.get(&link).returned()["m1_master"].to_string().contains("web1")
    });
    let sql = json!({"client": "runner", "fun": "resource.query", "arg": "SELECT id FROM minion ORDER BY id"});
    assert_eq!(admin.call(sql.clone()).returned(), json!([{"id": "db1"}, {"id": "web1"}]));
    let csv = admin.call(with(sql, json!({"format": "csv"}))).returned();
    assert_eq!(Vec::from_iter(csv.as_str().unwrap().lines()), ["id", "db1", "web1"]);
    let failed = json!({"client": "runner", "fun": "jobs.lookup_jid", "full_return": true});
    assert_eq!(admin.call(failed).returned()["data"]["success"], false);

    let keys = admin.call(json!({"client": "wheel", "fun": "key.list_all"})).returned();
    assert_eq!(keys["data"]["return"]["minions"], json!(["db1", "web1"]));
    assert_eq!(admin.get("/keys").ok().json()["return"], keys["data"]["return"]);
    assert!(admin.get("/keys/web1").ok().json()["return"]["minions"]["web1"].is_string());
    let started = admin.call(json!({"client": "wheel_async", "fun": "key.list_all"})).returned();
    assert_eq!(started["tag"], format!("salt/wheel/{}", started["jid"].as_str().unwrap()));

    // An answer of this size streams.
    let large = json!({"fun": "test.echo", "arg": ["é\"".repeat(200_000)]});
    let answer = ping(large.clone());
    assert_eq!(answer.header("Transfer-Encoding"), Some("chunked"));
    assert!(answer.returned() == json!({"web1": large["arg"][0], "db1": large["arg"][0]}));

    db.stop();
    assert_eq!(ping(json!({"timeout": 1})).returned(), json!({"web1": true, "db1": false}));
}

#[test]
fn bodies_tokens_and_refusals_follow_salt_api() {
    let fleet = Fleet::new();
    let master = master(
        &fleet,
        json!({"netapi_enable_clients": ["local", "runner", "wheel"], "auto_accept": false}),
    );
    let stranger = Api::of(&master);
    let (admin, junior) = (stranger.login("admin"), stranger.login("junior"));

    let credentials = json!({"username": "admin", "password": Api::PASSWORD, "eauth": "file"});
    let archive = stranger.post("/keys", &with(credentials.clone(), json!({"mid": "web1"}))).ok();
    let mut minion = fleet.prepare_minion("web1", &[&master], json!({}));
    std::fs::create_dir_all(minion.pki_dir()).unwrap();
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(fleet.write("keys.tar", archive.body)).arg("-C").arg(minion.pki_dir());
    Outcome::of(&mut tar).ok();
    minion.start();
    wait_until("the minion", || admin.call(local("*", "test.ping")).returned()["web1"] == true);

    let post = |content_type: &str, body: &str| {
        admin.with_header("Content-Type", content_type).request("POST", "/", body.as_bytes())
    };
    let echo = r#"{"client": "local", "tgt": "web1", "fun": "test.arg", "arg": [1, "a b"]}"#;
    for (content_type, body) in [
        ("text/plain;charset=UTF-8", echo),
        ("application/json", &format!("\u{feff}[{echo}]\r\n")),
        (
            "application/x-yaml",
            "- client: local\r\n  tgt: '*'\r\n  fun: test.arg\r\n  arg: [1, a b]",
        ),
        (
            "application/x-www-form-urlencoded",
            "client=local&tgt=*&fun=test.arg&arg=1&arg=a+b&timeout=9",
        ),
    ] {
        assert_eq!(
            post(content_type, body).returned()["web1"]["args"],
            json!([1, "a b"]),
            "{body}"
        );
    }
    let yaml = admin.with_header("Accept", "application/json;q=0.5, application/x-yaml");
    assert_eq!(yaml.call(local("*", "test.ping")).ok().body.trim_end(), "return:\n- web1: true");

    let token = stranger.post("/token", &credentials).ok().json()[0]["token"].take();
    for proof in [credentials.clone(), json!({"token": token})] {
        let answer = stranger.post("/run", &json!([with(local("*", "test.ping"), proof)]));
        assert_eq!(answer.returned(), json!({"web1": true}));
    }
    let bearer =
        stranger.with_header("Authorization", &format!("Bearer {}", token.as_str().unwrap()));
    bearer.get("/stats").ok();

    let ping = |more: Value| admin.call(with(local("*", "test.ping"), more));
    let wrong = with(credentials, json!({"password": "wrong"}));
    for (answer, status, text) in [
        (stranger.post("/login", &wrong), 401, "not accepted"),
        (stranger.post("/run", &with(local("*", "test.ping"), wrong.clone())), 401, "not accepted"),
        (stranger.post("/run", &local("*", "test.ping")), 401, "no token"),
        (stranger.with_token("00").get("/events"), 401, "token"),
        (junior.call(local("*", "grains.items")), 401, "grains.items"),
        (junior.get("/keys"), 401, "key.list_all"),
        (ping(json!({"client": "local_async"})), 400, "netapi_enable_clients"),
        (ping(json!({"client": "ssh"})), 400, "`client` must be"),
        (ping(json!({"tgt": null})), 400, "`tgt` is missing"),
        (ping(json!({"tgt_type": "range"})), 400, "`tgt_type` must be"),
        (ping(json!({"ret": "mysql"})), 400, "no returners"),
        (admin.call(json!({"client": "runner", "fun": "no.such"})), 400, "no.such"),
        (admin.call(json!([1])), 400, "list of maps"),
        (post("application/json", "{"), 400, "not JSON"),
        (post("text/yaml", "a: &a [1]\nb: *a"), 400, "aliases"),
        (post("text/yaml", &"- 1\n".repeat(70_000)), 413, "send JSON"),
        (post("image/png", "x"), 406, "Content-Type"),
        (admin.with_header("Accept", "image/png").get("/jobs"), 406, "Accept"),
        (admin.get("/run"), 405, "method"),
        (admin.get("/none"), 404, "no such route"),
    ] {
        let has_text = answer.json()["return"].as_str().is_some_and(|it| it.contains(text));
        assert!(answer.status == status && has_text, "{status} {text}: {answer:?}");
    }

    // A stream has what happens after its headers, and ends with its session.
    let mut events = admin.stream("/events");
    junior.call(local("web1", "test.ping")).ok();
    let returned = std::iter::from_fn(|| events.next_event())
        .find(|event| event.data["tag"].as_str().unwrap().ends_with("/ret/web1"));
    assert_eq!(returned.unwrap().data["data"]["id"], "web1");
    admin.request("POST", "/logout", b"").ok();
    while events.next_event().is_some() {}
    assert_eq!(admin.get("/stats").status, 401);
}
