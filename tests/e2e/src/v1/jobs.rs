//! Jobs, runners and the audit log under `/v1`.

use std::io::{BufRead, BufReader};

use super::*;

#[track_caller]
fn start(api: &Api, job: &Value) -> String {
    let started = api.post("/v1/jobs", job);
    assert_eq!(started.status, 202, "{started:?}");
    started.header("location").unwrap().to_owned()
}

#[test]
fn a_job_is_started_followed_paged_and_cancelled() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({}));
    let _web = fleet.minion("web1", &[&master], json!({"dummy_resource_count": 5}));
    let _others = ["db1", "db2"].map(|id| fleet.minion(id, &[&master], json!({})));
    master.wait_for_count(json!({"dummy": 5}));
    let [admin, junior] = ["admin", "junior"].map(|user| Api::of(&master).login(user));

    let call =
        json!({"tgt": "web1", "fun": "test.arg", "arg": ["a=1", "007"], "kwarg": {"k": [1]}});
    let own = start(&junior, &call);
    let returns = items(&junior, &format!("{own}/returns/stream"));
    assert_eq!([&returns[0]["target"], &returns[0]["state"]], ["web1", "returned"]);
    assert_eq!(returns[0]["return"]["args"], call["arg"]);
    assert_eq!(returns[0]["return"]["kwargs"]["k"], json!([1]));
    assert_error(
        junior.post("/v1/jobs", &json!({"tgt": "*", "fun": "test.ping"})),
        403,
        "denied",
        "",
    );
    let wide_integer = br#"{"tgt": "web1", "fun": "test.arg", "arg": [[18446744073709551616]]}"#;
    let jid = junior.request("POST", "/v1/jobs", wide_integer).ok().json()["jid"].take();
    let echoed = junior.get(&format!("/v1/jobs/{}/returns/stream", jid.as_str().unwrap())).body;
    assert!(echoed.contains("[18446744073709551616]"), "{echoed}");
    let nobody = json!({"tgt": "nobody", "fun": "test.ping"});
    assert_error(admin.post("/v1/jobs", &nobody), 404, "no_targets", "No minions");

    let wide = start(&admin, &json!({"tgt": "*", "fun": "test.ping"}));
    assert_eq!(items(&admin, &format!("{wide}/returns/stream")).len(), 8);
    let paged = column(&all_pages(&admin, &format!("{wide}/returns?limit=3"), || {}), "target");
    assert!(paged.len() == 8 && paged.is_sorted_by(|a, b| a < b), "{paged:?}");
    assert_eq!(admin.get(&wide).ok().json()["states"], json!({"returned": 8}));
    for path in ["", "/returns", "/returns/stream"] {
        let seen = junior.get(&format!("{wide}{path}")).ok().body;
        assert!(!seen.contains("db1") && !seen.contains("db2"), "{seen}");
    }

    // The first target returns at once, the second waits for the gate, and the third never starts.
    let (gate, notes) = (fleet.dir().join("gate"), fleet.write("notes", ""));
    let command = format!(
        "echo >>{0}; while [ $(wc -l <{0}) -gt 1 ] && [ ! -e {1} ]; do sleep 0.02; done",
        notes.display(),
        gate.display()
    );
    let call = json!({"tgt": "db1,db2,web1", "tgt_type": "list", "fun": "cmd.run", "arg": [command], "batch": 1});
    let batch = start(&admin, &call);
    let (_, body) = admin.open("GET", &format!("{batch}/returns/stream"), b"");
    let mut lines = BufReader::new(body).lines().map(Result::unwrap);
    let mut text = String::from_iter(lines.by_ref().take(2));
    assert!(text.contains(r#""state":"returned""#), "{text}");
    wait_until("the second target", || std::fs::read(&notes).unwrap().len() == 2);
    assert_error(junior.get(&batch), 404, "not_found", "no job");
    assert_error(junior.post(&format!("{batch}/cancel"), &json!({})), 404, "not_found", "no job");
    assert_eq!(admin.post(&format!("{batch}/cancel"), &json!({})).ok().json()["cancelled"], 1);
    fleet.write("gate", "");
    text.extend(lines);
    let returns: Value = serde_json::from_str(&text).unwrap();
    let returns = returns["items"].as_array().unwrap();
    assert_eq!(column(returns, "state"), ["returned", "returned", "expired"]);
    assert!(returns[2]["reason"].as_str().unwrap().contains("cancelled"));

    let functions = column(&all_pages(&admin, "/v1/jobs?user=admin&limit=1", || {}), "fun");
    assert_eq!(functions, ["cmd.run", "test.ping"]);
    let refusals = items(&admin, "/v1/audit?allowed=false&fun=test.*");
    assert_eq!([&refusals[0]["user"], &refusals[0]["tgt"]], ["junior", "*"]);

    let run = |api: &Api, fun: &str, body: Value| api.post(&format!("/v1/runners/{fun}"), &body);
    assert_eq!(run(&admin, "resource.count", json!({})).ok().json()["return"], json!({"dummy": 5}));
    let entries = run(&admin, "jobs.lookup_jid", json!({"arg": [wide.rsplit('/').next()]}));
    assert_eq!(entries.ok().json()["return"].as_object().unwrap().len(), 8);
    let csv =
        run(&admin, "resource.query", json!({"kwarg": {"sql": "SELECT 'a\"' x", "format": "csv"}}));
    assert_eq!(
        Vec::from_iter(csv.ok().json()["return"].as_str().unwrap().lines()),
        ["x", r#""a""""#]
    );
    let started = run(&admin, "resource.count", json!({"async": true})).ok().json();
    let path = format!("/v1/jobs/{}/returns/stream", started["jid"].as_str().unwrap());
    assert!(json!(items(&admin, &path)).to_string().contains(r#"{"dummy":5}"#));
    assert_error(run(&junior, "resource.count", json!({})), 403, "denied", "");
    assert!(column(&items(&admin, "/v1/runners"), "fun").contains(&"manage.up".into()));
}

#[test]
fn an_idempotency_key_starts_one_job_across_members_and_restarts() {
    let fleet = Fleet::new();
    let mut masters = fleet.api_cluster::<2>(users(), json!({}));
    let _minion = fleet.minion("web1", &masters.each_ref(), json!({}));
    let token = Api::of(&masters[0]).login("admin").token().to_owned();
    let apis = masters.each_ref().map(|master| Api::of(master).with_token(&token));
    let (notes, key) = (fleet.write("notes", ""), "Idempotency-Key");
    let call =
        json!({"tgt": "web1", "fun": "cmd.run", "arg": [format!("echo >>{}", notes.display())]});

    let mut jobs = Vec::new();
    for name in ["a", "b", "c"] {
        let same: BTreeSet<_> = std::thread::scope(|scope| {
            let tries = apis.iter().chain(&apis).map(|api| api.with_header(key, name));
            let tries = Vec::from_iter(tries.map(|api| scope.spawn(|| start(&{ api }, &call))));
            tries.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(same.len(), 1, "{same:?}");
        jobs.extend(same);
    }
    for (job, api) in jobs.iter().flat_map(|job| apis.iter().map(move |api| (job, api))) {
        assert_eq!(column(&items(api, &format!("{job}/returns/stream")), "state"), ["returned"]);
    }
    masters.iter_mut().for_each(|master| master.restart());
    let again = apis[1].with_header(key, "a");
    wait_until("the master to serve", || again.get(&jobs[0]).status == 200);
    assert_eq!(start(&again, &call), jobs[0]);
    assert_eq!(std::fs::read(&notes).unwrap().len(), 3);

    let ping = json!({"tgt": "web1", "fun": "test.ping"});
    assert_error(again.post("/v1/jobs", &ping), 422, "invalid", "request was different");
    let junior = Api::of(&masters[1]).login("junior").with_header(key, "a");
    assert_ne!(start(&junior, &ping), jobs[0]);
}

#[test]
fn a_client_that_is_not_enabled_stays_closed() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({"netapi_enable_clients": ["runner"]}));
    let admin = Api::of(&master).login("admin");
    admin.post("/v1/runners/resource.count", &json!({})).ok();
    let ping = json!({"tgt": "*", "fun": "test.ping"});
    assert_error(admin.post("/v1/jobs", &ping), 403, "denied", "netapi_enable_clients");
    let mut brine = std::process::Command::new(brine_harness::program("brine"));
    brine.args(["--url", &admin.url(), "*", "test.ping"]).env("BRINE_TOKEN", admin.token());
    brine_harness::Outcome::of(brine.arg("-c").arg(fleet.dir())).fails(1, "netapi_enable_clients");
}
