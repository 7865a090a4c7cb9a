//! A run is its user's, and has that user's rights of the moment.

use brine_harness::Api;

use super::*;

#[test]
fn a_user_has_only_their_own_runs_and_one_stops_when_its_token_is_revoked() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let rules = json!(["cmd.run", {"@runner": ["state.orchestrate"]}]);
    let users = json!({"dev": rules, "other": [".*", "@runner"], "admin": [".*", "@runner", "@wheel", "@jobs"]});
    let master = fleet.api_master("m1", users, steps.settings());
    let _minions = ["a", "b"].map(|id| steps.minion(id, &[&master]));
    let batch = steps.step("s1", json!({"batch": 1}));
    steps.write("deploy", &[("s1", batch), ("s2", steps.step("s2", json!({})))]);
    steps.set("hold-s1");
    let api = Api::of(&master);
    let [dev, other, admin] = ["dev", "other", "admin"].map(|user| api.login(user));
    assert_eq!(dev.post("/v1/runs", &json!({"mods": "missing"})).status, 422);
    let started = dev.post("/v1/runs", &json!({"mods": "deploy"})).ok();
    let (path, jid) = (started.header("location").unwrap(), started.json()["jid"].clone());
    let (jid, none) = (jid.as_str().unwrap(), json!({}));
    steps.wait_for("s1-a");

    for (user, count) in [(&dev, 1), (&other, 0), (&admin, 1)] {
        assert_eq!(
            user.get("/v1/runs?status=running").ok().json()["items"].as_array().unwrap().len(),
            count
        );
    }
    assert_eq!(other.get(path).status, 404);
    assert_eq!(other.stream(&format!("{path}/stream")).status, 404);
    for control in ["pause", "resume", "cancel"] {
        assert_eq!(other.post(&format!("{path}/{control}"), &none).status, 404);
        let runner = format!("/v1/runners/state.orchestrate_{control}");
        assert_eq!(other.post(&runner, &json!({"arg": [jid]})).status, 404);
    }

    let job = dev.get(path).ok().json()["steps"][0]["jobs"][0].clone();
    dev.post("/logout", &none).ok();
    master.wait_for_answer(&["jobs.list_job", job.as_str().unwrap()], |job| {
        job["States"]["b"] == "expired"
    });
    steps.clear("hold-s1");
    assert_eq!(statuses(&wait_for_status(&master, jid, "failed")), "failed skipped");
    assert_eq!(steps.notes(), "s1-a");
    // Nobody lends a run their rights.
    assert_eq!(admin.post(&format!("{path}/resume"), &none).status, 403);

    let dev = api.login("dev");
    dev.post(&format!("{path}/resume"), &none).ok();
    let mut stream = dev.stream(&format!("{path}/stream"));
    let last = std::iter::from_fn(|| stream.next_event()).last().unwrap().data;
    assert_eq!((&last["status"], &last["user"]), (&json!("succeeded"), &json!("dev")));
    assert_eq!(steps.notes(), "s1-a s1-b s2-a s2-b");
    let entries = master.answer(&["audit.list", "user=dev", "fun=cmd.run"]);
    assert_eq!(
        Vec::from_iter(entries.as_array().unwrap().iter().map(|it| &it["via"])),
        [&json!("run"); 3]
    );
    assert_eq!(master.answer(&["audit.list", "user=dev", "fun=*_resume"])[0]["jid"], jid);
}
