//! Webhooks: their events, their senders' rights, signatures, and deduplication.

use super::*;

/// GitHub's documented example of a signature, for the body `Hello, World!`.
const GITHUB_SECRET: &str = "It's a Secret to Everybody";
const SIGNATURE: &str = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";

fn bodies(master: &Master, glob: &str) -> Vec<Value> {
    master.events(glob).into_iter().map(|(_, body)| body).collect()
}

#[test]
fn a_hook_is_an_event_without_credentials_and_its_reactions_have_its_senders_rights() {
    let fleet = Fleet::new();
    let rule = "echo:
  local.test.echo:
    - tgt: {{ data.post.get('tgt', 'web1') }}
    - arg: [{{ tag }}]
keys: wheel.key.list_all
";
    let webhooks = json!({
        "github": {"github_secret": GITHUB_SECRET},
        "ci/gitlab": {"gitlab_token": "lab-secret", "perms": [{"db*": ["test.echo"]}]},
    });
    let reactor = json!([{"salt/netapi/hook/*": [fleet.write("rule.sls", rule)]}]);
    let settings = json!({"api": {"webhooks": webhooks}, "reactor": reactor});
    let mut master = fleet.api_master("m1", users(), settings);
    let _minions = ["web1", "db1"].map(|id| fleet.minion(id, &[&master], json!({})));
    let (api, on) =
        (Api::of(&master), |tgt: &str| json!({"tgt": tgt, "principal": {"who": "Pillar"}}));
    let junior = api
        .login("junior")
        .with_header("X-Api-Key", "proxy-secret")
        .with_header("x-my-event", "push");

    assert_eq!(api.post("/hook/a", &on("web1")).status, 401);
    assert_eq!(junior.post("/hook/own/host", &on("web1")).ok().json(), json!({"success": true}));
    junior.post("/hook/other", &on("db1")).ok();
    for taken in ["/hook/github", "/hook//%67ithub/push", "/hook/ci%2Fgitlab"] {
        assert_eq!(junior.post(taken, &on("web1")).status, 401, "{taken}");
    }
    assert_eq!(junior.request("POST", "/hook/a", b"{").status, 400);
    assert_eq!(junior.post("/hook/a%0Ab", &on("web1")).status, 400);
    assert_eq!(junior.post("/hook/a", &json!("x".repeat(1 << 20))).status, 413);
    junior.post("/logout", &json!({})).ok();

    let github =
        api.with_header("X-Hub-Signature-256", SIGNATURE).with_header("X-GitHub-Delivery", "1");
    let github = github.with_header("Content-Type", "application/x-www-form-urlencoded");
    let sent = [&b"Hello, World?"[..], b"Hello, World!", b"Hello, World!"];
    assert_eq!(
        sent.map(|body| github.request("POST", "/hook/github/push", body).status),
        [401, 200, 200]
    );
    let gitlab = |token| api.with_header("X-Gitlab-Token", token);
    assert_eq!(gitlab("lab-secreT").post("/hook/ci/gitlab", &on("db1")).status, 401);
    for tgt in ["web1", "db1"] {
        gitlab("lab-secret").post(&format!("/hook/ci/gitlab/{tgt}"), &on(tgt)).ok();
    }

    let hooks = bodies(&master, "salt/netapi/hook*");
    assert_eq!(hooks.len(), 5, "{hooks:?}");
    assert_eq!(
        (&hooks[0]["post"], &hooks[0]["body"]),
        (&on("web1"), &json!(on("web1").to_string()))
    );
    assert_eq!(hooks[0]["headers"]["X-My-Event"], "push");
    // Two jobs are refused, and so is the wheel for all but GitHub's hook.
    wait_until("the reactions", || {
        let counts = ["brine/reactor/error", "salt/job/*/ret/*", "salt/wheel/*/ret"];
        counts.map(|glob| master.events(glob).len()) == [6, 3, 1]
    });
    let jobs = bodies(&master, "salt/job/*/new");
    let mut jobs = Vec::from_iter(jobs.iter().map(|it| json!([it["user"], it["tgt"]]).to_string()));
    jobs.sort();
    assert_eq!(
        jobs,
        [r#"["hook:ci/gitlab","db1"]"#, r#"["hook:github","web1"]"#, r#"["junior","web1"]"#]
    );
    let audited = master.answer(&["audit.list", "user=junior", "fun=test.echo"]);
    let audited =
        Vec::from_iter(audited.as_array().unwrap().iter().map(|it| (&it["via"], &it["allowed"])));
    assert!(
        audited.len() == 2 && audited.contains(&(&json!("hook"), &json!(false))),
        "{audited:?}"
    );
    master.stop();
    assert_nowhere(
        &master.data_dir(),
        &[junior.token(), "lab-secret", "proxy-secret", &SIGNATURE[7..]],
    );

    for (webhook, error) in [
        (json!({"perms": ["test.ping"]}), "it needs github_secret or gitlab_token"),
        (json!({"gitlab_token": ""}), "its secret is empty"),
        (json!({"gitlab_token": "a", "perms": null}), "perms: it has no value"),
        (json!({"gitlab_token": null}), "gitlab_token: it has no value"),
        (json!({"gitlab_token": "a", "perm": ["a.b"]}), "not perm"),
        (json!({"gitlab_token": "a", "perms": [{"N@none": ["a.b"]}]}), "none"),
    ] {
        let mut options = master.setting("api").clone();
        options["webhooks"] = json!({"ci": webhook});
        master.configure(json!({"api": options}));
        master.spawn();
        master.wait_for_log(error);
        assert_eq!(master.wait_for_exit(), Some(1));
    }
}

#[test]
fn one_key_is_one_event_and_one_reaction_across_members_and_restarts() {
    let fleet = Fleet::new();
    let rule = fleet.write("rule.sls", "keys: wheel.key.list_all");
    let mut masters =
        fleet.api_cluster::<3>(users(), json!({"reactor": [{"salt/netapi/hook/once": [rule]}]}));
    let token = Api::of(&masters[0]).login("admin").token().to_owned();
    let apis = masters.each_ref().map(|master| Api::of(master).with_token(&token));
    let send = |api: &Api, key: &str| {
        api.with_header("Idempotency-Key", key).post("/hook/once", &json!({"key": key})).status
    };
    std::thread::scope(|scope| {
        for api in apis.iter().cycle().take(12) {
            scope.spawn(move || assert_eq!(send(api, "a"), 200));
        }
    });
    // Each member is down in turn, so the leader is once.
    for down in 0..3 {
        masters[down].kill();
        for key in ["a", "b"] {
            wait_until("a leader", || send(&apis[(down + 1) % 3], key) == 200);
        }
        masters[down].start();
        wait_until("it to be back", || send(&apis[down], "b") == 200);
    }
    let other_user = Api::of(&masters[0]).login("junior").with_header("Idempotency-Key", "a");
    other_user.post("/hook/other", &json!({})).ok();

    let ids = |master: &Master| {
        Vec::from_iter(bodies(master, "salt/netapi/hook/*").iter().map(|it| it["event_id"].clone()))
    };
    wait_until("the same three events", || {
        masters.iter().all(|it| ids(it).len() == 3 && ids(it) == ids(&masters[0]))
    });
    let audited =
        || masters[0].answer(&["audit.list", "fun=key.list_all"]).as_array().unwrap().len();
    let lost = || masters.iter().map(|it| it.events("brine/reactor/lost").len()).sum::<usize>();
    wait_until("both reactions", || audited() + lost() >= 2);
    assert!(audited() <= 2);
}

#[test]
fn a_flood_of_hooks_removes_only_its_own_events() {
    let fleet = Fleet::new();
    let api = json!({"webhook_url": "in", "webhook_disable_auth": true, "webhooks": {"ci": {"gitlab_token": "a"}}});
    let master =
        fleet.api_master("m1", users(), json!({"api": api, "event_log_max_bytes": 200_000}));
    let (minion, api) = (fleet.minion("web1", &[&master], json!({})), Api::of(&master));
    minion.answer(&["event.send", "app/rare"]);
    api.with_header("X-Gitlab-Token", "a").post("/in/ci", &json!({})).ok();
    assert_eq!(
        [api.post("/in/ci", &json!({})).status, api.post("/hook", &json!({})).status],
        [401, 404]
    );
    for _ in 0..40 {
        api.post("/in", &json!({"text": "x".repeat(10_000)})).ok();
    }
    let counts =
        ["app/rare", "salt/netapi/hook/ci", "salt/netapi/hook"].map(|it| master.events(it).len());
    assert!(matches!(counts, [1, 1, 1..=10]), "{counts:?}");
}
