//! Requests that are past a limit, or that no command would send.

use brine_wire::minion::jobs::JobMeta;
use brine_wire::{Argument, Call, codec};

use super::*;

#[test]
fn a_limited_users_bad_request_is_refused_as_such_and_harms_nothing() {
    let fleet = Fleet::new();
    let users = json!({"junior": [{"web*": ["test.*"]}, "@runner"]});
    let master = fleet.api_master("m1", users, json!({}));
    let _minion = fleet.minion("web1", &[&master], json!({}));
    let junior = Api::of(&master).login("junior");

    let spec = json!({"text": "web1", "kind": "glob"});
    let send = |request: Value| {
        let client = junior.with_header("Brine-Release", brine_runtime::RELEASE);
        client.request("POST", "/v1/cli", &codec::encode(&request)).ok().body
    };
    let nested_call = |depth: usize| {
        let nested = format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        let argument =
            Argument::from(serde_json::from_str::<brine_wire::value::Value>(&nested).unwrap());
        Call { function: "test.arg".into(), args: vec![argument], kwargs: Vec::new() }
    };
    let by_hand = |depth: usize, change: &dyn Fn(&mut Value)| {
        let meta = JobMeta { tgt: "".into(), tgt_type: "".into(), user: "".into(), dedup: None };
        let seconds = json!({"secs": 5, "nanos": 0});
        let pace =
            json!({"timeout": seconds, "queue": seconds, "batch_wait": seconds, "failhard": false});
        let mut job = json!({"call": nested_call(depth), "about": meta, "pace": pace});
        change(&mut job);
        send(json!({"Job": {"spec": spec, "wish": job}}))
    };
    assert!(by_hand(66, &|_| {}).contains("Started"));
    assert!(by_hand(72, &|_| {}).contains("nested more than 64 deep"));
    let rollout = send(json!({"Rollout": {"spec": spec, "call": nested_call(72), "options": {}}}));
    assert!(rollout.contains("nested more than 64 deep"), "{rollout}");
    assert!(
        by_hand(1, &|job| job["batch"] = json!({"Targets": 0})).contains("at least one target")
    );
    for wait in ["timeout", "queue", "batch_wait"] {
        let answer = by_hand(1, &|job| job["pace"][wait]["secs"] = u64::MAX.into());
        assert!(answer.contains("waits at most"), "{answer}");
    }
    let jobs = items(&junior, "/v1/jobs?fun=test.arg");
    let returns = format!("/v1/jobs/{}/returns/stream", jobs[0]["jid"].as_str().unwrap());
    assert_eq!((jobs.len(), &items(&junior, &returns)[0]["state"]), (1, &json!("returned")));
    assert_eq!(master.answer(&["audit.list", "fun=test.arg"]).as_array().unwrap().len(), 1);

    let large = json!({"tgt": "web1", "fun": "test.arg", "arg": ["x".repeat(3 << 20)]});
    assert_error(junior.post("/v1/jobs", &large), 413, "limit", "the limit is 3 MiB");
    assert_eq!(junior.post("/minions", &large).status, 413);
    let run = |fun: &str, kwarg: Value| {
        junior.post(&format!("/v1/runners/{fun}"), &json!({"kwarg": kwarg}))
    };
    assert_error(
        run("mine.get", json!({"tgt": ["a", "b"], "fun": "x"})),
        422,
        "failed",
        "tgt_type=list",
    );

    let keywords = Value::from_iter((0..200_000).map(|number| (format!("k{number}"), 1)));
    let job = json!({"tgt": "web1", "fun": "cmd.run", "kwarg": keywords});
    assert_error(run("salt.execute", job), 403, "denied", "cmd.run");

    let mut streams = Vec::from_iter((0..128).map(|_| junior.stream("/v1/changes/stream")));
    assert_error(junior.get("/v1/counts"), 429, "limit", "128 runners and queries");
    junior.post("/v1/jobs", &json!({"tgt": "web1", "fun": "test.ping"})).ok();
    streams.pop();
    wait_until("a free slot", || junior.get("/v1/counts").status == 200);
}
