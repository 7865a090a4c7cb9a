//! The routes under `/v1`: the inventory, its changes and events.

mod bounds;
mod description;
mod jobs;
mod remote;
mod resume;

use std::collections::BTreeSet;
use std::io::Read;

use brine_harness::{Answer, Api, Fleet, Master, wait_until};
use serde_json::{Value, json};

use crate::cluster::sharding::{populate, routed};
use crate::inventories::{from_file, vms};

fn users() -> Value {
    json!({"admin": [".*", "@runner", "@wheel", "@jobs"], "junior": [{"M@web1": ["test.*"]}]})
}

#[track_caller]
fn assert_error(answer: Answer, status: u16, code: &str, text: &str) {
    let error = &answer.json()["error"];
    assert_eq!((answer.status, error["code"].as_str()), (status, Some(code)), "{answer:?}");
    assert!(error["message"].as_str().unwrap().contains(text), "{answer:?}");
}

#[track_caller]
fn items(api: &Api, path: &str) -> Vec<Value> {
    serde_json::from_value(api.get(path).ok().json()["items"].take()).unwrap()
}

/// Reads a whole list, and calls `between` after each page. `path` must have a query.
#[track_caller]
fn all_pages(api: &Api, path: &str, mut between: impl FnMut()) -> Vec<Value> {
    let (mut all, mut cursor) = (Vec::new(), String::new());
    loop {
        let page = api.get(&format!("{path}{cursor}")).ok().json();
        all.extend(page["items"].as_array().unwrap().iter().cloned());
        match page["next"].as_str().filter(|_| page["has_more"] != false) {
            Some(next) => cursor = format!("&cursor={next}"),
            None => return all,
        }
        between();
    }
}

fn column(rows: &[Value], name: &str) -> Vec<String> {
    rows.iter().map(|row| row[name].as_str().unwrap().to_owned()).collect()
}

/// Rewrites the source of a minion, and waits until the master has it.
#[track_caller]
fn register(fleet: &Fleet, master: &Master, minion: &str, records: String) {
    fleet.write(&format!("{minion}.jsonl"), records);
    wait_until("a refresh", || master.run(&["resource.refresh", minion]).code == 0);
}

#[test]
fn the_inventory_is_paged_counted_and_queried_within_a_users_reach() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({}));
    let nested = r#"{"id": "a/b", "owner": {"team": "x"}}"#;
    let mut sources = from_file(&fleet.write("web1.jsonl", vms(0..60, "red")));
    sources["resource_sources"]["disk"] =
        json!({"file": fleet.write("disks.jsonl", format!("{nested}\n{}", vms(0..60, "grey")))});
    let _web = fleet.minion("web1", &[&master], sources);
    let _db = fleet.minion(
        "db1",
        &[&master],
        from_file(&fleet.write("db1.jsonl", vms(900..902, "blue"))),
    );
    master.wait_for_count(json!({"disk": 61, "vm": 62}));
    let [admin, junior] = ["admin", "junior"].map(|user| Api::of(&master).login(user));

    // Pages end between two types of one id, and the inventory changes after each.
    let mut round = 0;
    let listed = all_pages(&admin, "/v1/resources?limit=17&fields=colour", || {
        round += 1;
        register(
            &fleet,
            &master,
            "web1",
            vms(10..60 + round * 7, "red") + &vms(0..round % 2 * 10, "red"),
        );
    });
    let names = Vec::from_iter(column(&listed, "id").into_iter().zip(column(&listed, "type")));
    assert!(names.is_sorted_by(|a, b| a < b), "{names:?}");
    for (id, rtype) in (10..60).flat_map(|n| ["disk", "vm"].map(|rtype| (format!("vm-{n}"), rtype)))
    {
        assert!(names.contains(&(id, rtype.into())), "{names:?}");
    }
    assert_eq!(
        listed[0],
        json!({"id": "a/b", "type": "disk", "minion": "web1", "grains": {"colour": null}})
    );
    assert_eq!(column(&items(&admin, "/v1/resources?tgt=T@minion"), "id"), ["db1", "web1"]);
    assert_eq!(column(&items(&junior, "/v1/resources?tgt=T@minion"), "id"), ["web1"]);

    assert_eq!(admin.get("/v1/resources/disk/a%2Fb").ok().json()["grains"]["owner"]["team"], "x");
    admin.get("/v1/resources/vm/vm-900").ok();
    assert_error(junior.get("/v1/resources/vm/vm-900"), 404, "not_found", "vm-900");
    let teams = json!([{"value": "x", "count": 1}, {"value": null, "count": 60}]);
    assert_eq!(json!(items(&admin, "/v1/counts?tgt=T@disk&by=owner:team")), teams);
    assert_eq!(
        json!(items(&admin, "/v1/counts?tgt=G@colour:blue")),
        json!([{"value": "vm", "count": 2}])
    );
    assert_eq!(json!(items(&junior, "/v1/counts?tgt=G@colour:blue")), json!([]));
    assert_eq!(column(&items(&admin, "/v1/schema"), "name"), ["disk", "minion", "vm"]);

    let query = |api: &Api, sql: &str| api.post("/v1/query", &json!({"sql": sql}));
    let rows = query(&admin, "SELECT id, id FROM minion ORDER BY 1").ok().json();
    let expected = json!([["db1", "db1"], ["web1", "web1"]]);
    assert_eq!(rows, json!({"columns": ["id", "id:1"], "items": expected, "warnings": []}));
    assert_eq!(query(&junior, "SELECT id FROM minion").ok().json()["items"], json!([["web1"]]));
    let numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000)";
    let many = query(&admin, &format!("{numbers} SELECT i FROM n")).ok();
    assert_eq!(many.header("transfer-encoding"), Some("chunked"));
    assert_eq!(many.json()["items"], Value::from_iter((1..=30000).map(|i| json!([i]))));

    let failing = format!("{numbers} SELECT json(iif(i < 30000, i, 'not JSON')) FROM n");
    let (status, mut body) =
        admin.open("POST", "/v1/query", json!({"sql": failing}).to_string().as_bytes());
    let mut text = String::new();
    assert!(status == 200 && body.read_to_string(&mut text).is_err(), "the connection is broken");
    assert!(serde_json::from_str::<Value>(&text).is_err());
    let last: Value = serde_json::from_str(text.lines().next_back().unwrap()).unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("JSON"), "{last}");

    assert_error(query(&admin, "DELETE FROM vm"), 422, "invalid", "");
    assert_error(admin.get("/v1/resources?target=x"), 400, "usage", "unknown field `target`");
    assert_error(admin.get("/v1/resources?limit=10001"), 400, "usage", "1 to 10000");
    assert_error(admin.get("/v1/resources?tgt=a+and"), 422, "invalid", "and");
    let next = admin.get("/v1/resources?limit=1").json()["next"].as_str().unwrap().to_owned();
    assert_error(
        admin.get(&format!("/v1/resources?cursor={}", &next[..8])),
        422,
        "invalid",
        "cursor",
    );
    assert_error(Api::of(&master).get("/v1/resources"), 401, "stranger", "token");
    assert_error(admin.get("/v1/nothing"), 404, "not_found", "route");
    let me = junior.get("/v1/whoami").ok().json();
    assert_eq!([&me["user"], &me["perms"]], [&json!("junior"), &users()["junior"]]);
}

#[test]
fn a_sharded_inventory_is_paged_whole() {
    let fleet = Fleet::new();
    let mut settings = routed("ring");
    settings["cluster_ring_replicas"] = 1.into();
    let masters = fleet.api_cluster::<2>(users(), settings);
    let _minion = populate(&fleet, &masters, 1);
    let listed = all_pages(&Api::of(&masters[1]).login("admin"), "/v1/resources?limit=700", || {});
    let expected = BTreeSet::from_iter((0..3000).map(|n| format!("vm-{n}")));
    assert_eq!(column(&listed, "id"), Vec::from_iter(expected));
    assert!(listed.iter().all(|resource| resource["grains"]["colour"] == "red"));
}

#[test]
fn changes_and_events_resume_with_nothing_lost_or_doubled() {
    let fleet = Fleet::new();
    let mut master = fleet.api_master("m1", users(), json!({}));
    let web =
        fleet.minion("web1", &[&master], from_file(&fleet.write("web1.jsonl", vms(0..5, "red"))));
    let db =
        fleet.minion("db1", &[&master], from_file(&fleet.write("db1.jsonl", vms(9..10, "red"))));
    master.wait_for_count(json!({"vm": 6}));
    let [admin, junior] = ["admin", "junior"].map(|user| Api::of(&master).login(user));

    let ids = ["vm-0", "vm-1", "vm-2", "vm-3", "vm-4"];
    assert_eq!(column(&all_pages(&junior, "/v1/changes?type=vm&limit=2", || {}), "id"), ids);
    assert_eq!(all_pages(&admin, "/v1/changes?type=vm&limit=1", || {}).len(), 6);
    let end = admin.get("/v1/changes?type=vm").json()["next"].as_str().unwrap().to_owned();
    assert_eq!(items(&admin, &format!("/v1/changes?type=vm&cursor={end}")).len(), 0);

    let paths = ["/v1/changes/stream?type=vm", "/v1/events/stream?tag=app/*"];
    let [mut changes, mut events] = paths.map(|path| junior.stream(path));
    register(&fleet, &master, "db1", vms(9..10, "blue"));
    register(&fleet, &master, "web1", vms(0..2, "blue") + &vms(2..5, "red"));
    for (minion, tag) in [(&db, "app/hidden"), (&web, "app/1"), (&web, "app/2")] {
        minion.call(&["event.send", tag]).ok();
    }
    let (change, event) = (changes.next_event().unwrap(), events.next_event().unwrap());
    let [id, before, after] = [&change.data["id"], &change.data["before"], &change.data["after"]];
    assert_eq!([id, &before["colour"], &after["colour"]], ["vm-0", "red", "blue"]);
    assert_eq!([&event.data["tag"], &event.data["data"]["id"]], ["app/1", "web1"]);

    master.restart();
    register(&fleet, &master, "web1", vms(0..2, "blue") + &vms(2..4, "red"));
    web.call(&["event.send", "app/3"]).ok();
    let resume = |path: &str, id: Option<String>, field: &str| {
        let mut stream = junior.with_header("Last-Event-ID", &id.unwrap()).stream(path);
        [(); 2].map(|()| stream.next_event().unwrap().data[field].take())
    };
    assert_eq!(resume(paths[0], change.id, "id"), ["vm-1", "vm-4"]);
    assert_eq!(resume(paths[1], event.id, "tag"), ["app/2", "app/3"]);
    assert_eq!(
        column(&items(&admin, &format!("/v1/changes?type=vm&cursor={end}")), "change").len(),
        4
    );
    let tags = column(&all_pages(&admin, "/v1/events?tag=app/*&limit=1", || {}), "tag");
    assert_eq!(tags, ["app/hidden", "app/1", "app/2", "app/3"]);

    // A client that reconnects before its first event has an id too.
    let (_, mut body) = junior.open("GET", paths[1], b"");
    let mut start = [0; 4];
    body.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"id: ");

    let other = fleet.api_master("m2", users(), json!({}));
    let elsewhere = Api::of(&other).login("admin").with_header("Last-Event-ID", &end);
    assert_error(elsewhere.get(paths[0]), 410, "gone", "another master");
    assert_error(admin.get("/v1/changes?cursor=c1.0"), 422, "invalid", "cursor");
}
