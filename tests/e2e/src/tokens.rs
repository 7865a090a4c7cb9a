//! The API's tokens: sessions, programs' tokens and one-time codes.

mod hooks;
mod wheel;

use std::fs;
use std::path::Path;

use brine_harness::{Api, Fleet, Master, wait_until};
use serde_json::{Value, json};

fn users() -> Value {
    json!({
        "admin": [".*", "@runner", "@wheel", "@jobs"],
        "junior": [{"web*": ["test.*"]}, "@runner"],
    })
}

fn create(master: &Master, name: &str, perms: &str) -> String {
    let created = master.answer(&["token.create", name, &format!("perms={perms}")]);
    created["token"].as_str().unwrap().into()
}

/// The status with which the master answers a request that every valid token may make.
fn status(master: &Master, token: &str) -> u16 {
    Api::of(master).with_token(token).stream("/events").status
}

fn runner(fun: &str, kwarg: Value) -> Value {
    json!({"client": "runner", "fun": fun, "kwarg": kwarg})
}

fn assert_nowhere(dir: &Path, secrets: &[&str]) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            assert_nowhere(&path, secrets);
        } else if let Ok(bytes) = fs::read(&path) {
            let text = String::from_utf8_lossy(&bytes);
            assert!(!secrets.iter().any(|secret| text.contains(secret)), "{path:?} has a secret");
        }
    }
}

#[test]
fn tokens_and_their_revocation_hold_on_every_member_also_one_that_was_down() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.api_cluster(users(), json!({}));
    let session = Api::of(&m1).login("junior");
    assert_eq!([&m2, &m3].map(|it| status(it, session.token())), [200; 2]);
    let (old, kept) = (create(&m1, "old", "[test.ping]"), create(&m2, "kept", "['.*']"));
    assert_eq!([&m2, &m3].map(|it| status(it, &old)), [200; 2]);

    // Of many attempts on all members at once, one gets the code's session.
    let code = m1.answer(&["token.code"])["code"].as_str().unwrap().to_owned();
    let credentials = json!({"eauth": "code", "username": "", "password": code});
    let apis = [&m1, &m2, &m3].map(Api::of);
    let answers: Vec<_> = std::thread::scope(|scope| {
        let attempts = apis.iter().rev().cycle().take(9);
        let attempts = attempts.map(|api| scope.spawn(|| api.post("/login", &credentials)));
        Vec::from_iter(attempts).into_iter().map(|it| it.join().unwrap()).collect()
    });
    let (mut won, lost): (Vec<_>, Vec<_>) = answers.into_iter().partition(|it| it.status == 200);
    assert!(won.len() == 1 && lost.iter().all(|it| it.status == 401), "{won:?} {lost:?}");
    let linked = won.remove(0).returned()["token"].as_str().unwrap().to_owned();
    assert_eq!(status(&m3, &linked), 200);

    m3.kill();
    let mut stream = Api::of(&m2).with_token(&old).stream("/events");
    assert_eq!(stream.status, 200);
    let revoked = m1.run(&["token.revoke", "old"]).ok();
    assert!(revoked.stderr.contains("takes effect on m3 only once"), "{revoked:?}");
    while stream.next_event().is_some() {}
    Api::of(&m2).with_token(session.token()).post("/logout", &json!({})).ok();
    let late = create(&m2, "late", "[test.ping]");

    // The member that revoked is gone, so m3 must learn of it from m2's copy, before it answers.
    m1.kill();
    m3.start();
    let expected = [(&*old, 401), (session.token(), 401), (&*kept, 200), (&*late, 200)];
    assert_eq!(expected.map(|(token, _)| (token, status(&m3, token))), expected);
    m2.kill();
    m3.restart();
    assert_eq!(expected.map(|(token, _)| (token, status(&m3, token))), expected);
    m3.stop();
    assert_nowhere(fleet.dir(), &[&old, &kept, &late, &code, &linked, session.token()]);
}

#[test]
fn a_programs_token_has_no_more_than_its_creator_has_now() {
    let fleet = Fleet::new();
    let mut master = fleet.api_master("m1", users(), json!({}));
    let _minions = ["web1", "db1"].map(|id| fleet.minion(id, &[&master], json!({})));
    let (api, ping) =
        (Api::of(&master), |tgt| json!({"client": "local", "tgt": tgt, "fun": "test.ping"}));
    let (junior, of_root) = (api.login("junior"), create(&master, "roots", "[test.ping]"));
    let everything = json!([".*", "@runner", "@wheel"]);
    let created = junior.call(runner("token.create", json!({"name": "ci", "perms": everything})));
    let ci = api.with_token(created.returned()["token"].as_str().unwrap());
    assert_eq!(ci.call(ping("web1")).returned(), json!({"web1": true}));
    assert_eq!(ci.call(ping("db1")).status, 401);
    assert_eq!(api.with_token(&of_root).call(runner("token.list", json!({}))).status, 401);
    assert_eq!(ci.call(runner("token.create", json!({"name": "x", "perms": [".*"]}))).status, 401);
    assert_eq!(ci.call(runner("token.code", json!({}))).status, 401);
    ci.post("/logout", &json!({})).ok();

    let names =
        |list: Value| Vec::from_iter(list.as_array().unwrap().iter().map(|it| it["name"].clone()));
    assert_eq!(names(junior.call(runner("token.list", json!({}))).returned()), ["ci"]);
    for others in [json!({"name": "roots"}), json!({"user": "root"})] {
        assert!(junior.call(runner("token.revoke", others)).body.contains("you "));
    }
    assert_eq!(names(master.answer(&["token.list"])), ["ci", "roots"]);
    master.run(&["token.create", "ci", "perms=[a.b]"]).fails(1, "named ci already");
    for (argument, error) in [("ttl=soon", "is not a time"), ("ttl=11000d", "is not a time")] {
        master.run(&["token.create", "x", "perms=[a.b]", argument]).fails(2, error);
    }
    master.run(&["token.create", "x", "perms=[]"]).fails(2, "perms is empty");
    master.run(&["token.create", "a b", "perms=[a.b]"]).fails(2, "a token's name");

    let mut narrowed = master.setting("external_auth").clone();
    narrowed["file"]["junior"] = json!([{"db*": ["test.ping"]}]);
    master.configure(json!({"external_auth": narrowed}));
    master.reload();
    assert_eq!((ci.call(ping("web1")).status, ci.call(ping("db1")).status), (401, 200));

    let htpasswd = fleet.dir().join("htpasswd");
    let (lines, mut stream) = (fs::read_to_string(&htpasswd).unwrap(), ci.stream("/events"));
    fs::write(&htpasswd, lines.replace("junior:", "unruled:")).unwrap();
    while stream.next_event().is_some() {}
    assert_eq!([ci.token(), junior.token()].map(|it| status(&master, it)), [401; 2]);
    let sign_in = |user, password| {
        api.post("/login", &json!({"eauth": "file", "username": user, "password": password}))
    };
    let (unruled, wrong) = (sign_in("unruled", Api::PASSWORD), sign_in("admin", "wrong"));
    assert_eq!((unruled.status, &unruled.body), (401, &wrong.body));

    fs::write(&htpasswd, lines).unwrap();
    let revoked = master.answer(&["token.revoke", "user=junior"]);
    assert_eq!(revoked, json!({"tokens": ["ci"], "sessions": 1}));
    assert_eq!(
        [ci.token(), junior.token(), &of_root].map(|it| status(&master, it)),
        [401, 401, 200]
    );
    let shown = [&["audit.list"][..], &["jobs.list_jobs"], &["token.list", "sessions=True"]];
    let shown = format!("{:?} {:?}", shown.map(|it| master.answer(it)), master.events("*"));
    assert!(shown.contains("auth.login") && shown.contains("token.create"), "{shown}");
    assert!([ci.token(), junior.token(), &of_root].iter().all(|token| !shown.contains(token)));
}

#[test]
fn sessions_expire_and_a_restore_revives_no_token() {
    let fleet = Fleet::new();
    let settings = json!({"token_expire": 600, "token_expire_user_override": {"file": ["admin"]}});
    let mut master = fleet.api_master("m1", users(), settings);
    assert!(!master.data_dir().join("tokens.redb").exists());
    let api = Api::of(&master);
    let [brief, ordinary] = ["admin", "junior"].map(|user| {
        let credentials =
            json!({"eauth": "file", "username": user, "password": Api::PASSWORD, "token_expire": 3});
        api.post("/login", &credentials).returned()
    });
    let seconds =
        |it: &Value| (it["expire"].as_f64().unwrap() - it["start"].as_f64().unwrap()).round();
    assert!(seconds(&brief) <= 3.0 && seconds(&ordinary) > 500.0, "{brief} {ordinary}");
    let [brief, ordinary] = [&brief, &ordinary].map(|it| it["token"].as_str().unwrap());
    let mut stream = api.with_token(brief).stream("/events");

    let [kept, revoked] = ["kept", "revoked"].map(|name| create(&master, name, "[test.ping]"));
    let backup = fleet.dir().join("backup");
    master.answer(&["backup.create", &format!("path={}", backup.display())]);
    master.answer(&["token.revoke", "revoked"]);
    while stream.next_event().is_some() {}
    wait_until("the session to expire", || status(&master, brief) == 401);
    assert_eq!(status(&master, ordinary), 200);

    master.stop();
    master.client("brine-master", &["--restore", backup.to_str().unwrap()]).ok();
    master.start();
    assert_eq!([&*kept, &*revoked, ordinary].map(|it| status(&master, it)), [200, 401, 401]);
}

#[test]
fn an_operator_can_see_what_a_token_may_do() {
    let fleet = Fleet::new();
    let settings = json!({"publisher_acl": {"no-such-account": ["test.ping"]}});
    let master = fleet.api_master("m1", users(), settings);
    let junior = Api::of(&master).login("junior");
    let perms = json!({"name": "ci", "perms": ["@manage", "@cluster"]});
    junior.call(runner("token.create", perms)).returned();
    let check = |user: &str, fun: &str| master.answer(&["auth.check", user, "@runner", fun]);
    let verdict = check("token:ci", "manage.up");
    assert_eq!(verdict["allowed"], true);
    assert_eq!([0, 1].map(|at| verdict["rules"][at]["rule"].clone()), ["@manage", "@runner"]);
    for fun in ["jobs.active", "cluster.status"] {
        assert_eq!(check("token:ci", fun)["allowed"], false, "{fun}");
    }
    let reason = check("no-such-account", "manage.up")["reason"].take();
    assert!(reason.as_str().unwrap().contains("eauth=publisher_acl"), "{reason}");

    let listed = master.client("brine-run", &["token.list", "format=csv"]).ok().stdout;
    assert!(listed.starts_with("name,user,from,created,expires,perms"), "{listed}");
    assert!(listed.contains("\nci,file:junior,"), "{listed}");

    let as_form = junior.with_header("content-type", "application/x-www-form-urlencoded");
    let refused = as_form.post("/", &runner("manage.up", json!({}))).json();
    assert_eq!(refused["return"], "a JSON body needs Content-Type: application/json");
}

#[test]
fn one_users_tokens_take_a_bounded_memory_and_no_room_from_others() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({}));
    let junior = Api::of(&master).login("junior");
    let perms = json!([r"test\.\w{12}"]);
    let try_create = |number: usize| {
        junior.call(runner("token.create", json!({"name": format!("t{number}"), "perms": perms})))
    };
    let refusal = (0..500).map(try_create).find(|answer| answer.status != 200).unwrap();
    assert!(refusal.status == 429 && refusal.body.contains("64 MiB"), "{refusal:?}");
    create(&master, "roots", &perms.to_string());
    master.run(&["token.revoke", "t0"]).ok();
    assert!(try_create(0).returned()["token"].is_string());
}
