//! Pillar from git is complete and from a single commit, or else an error.

mod faults;
mod refs;
mod servers;

use brine_harness::{Fleet, Master, Minion, Repository, wait_until, wait_until_formed};
use serde_json::{Value, json};

const TOP: &str = "base: {'*': [a, b]}";

/// A pillar of two files, each of which holds the number.
fn pillar_files(number: usize) -> [(&'static str, String); 3] {
    [("top.sls", TOP.into()), ("a.sls", format!("a: {number}")), ("b.sls", format!("b: {number}"))]
}

fn expected_pillar(number: usize) -> Value {
    json!({"a": number, "b": number})
}

/// Settings with which only `git_pillar.update` triggers another fetch.
fn from_git(remotes: Value) -> Value {
    json!({"ext_pillar": [{"git": remotes}], "git_pillar_base": "main", "git_pillar_update_interval": 3600, "pillar_roots": {}})
}

fn from_main(url: &str) -> Value {
    from_git(json!([format!("main {url}")]))
}

fn minion(fleet: &Fleet, master: &Master) -> Minion {
    fleet.minion("web", &[master], json!({"pillar_mask_output": false}))
}

#[track_caller]
fn assert_no_pillar(minion: &Minion, why: &str) {
    let items = minion.call(&["--out=json", "pillar.items"]);
    assert!(
        items.code != 0 && items.json()["local"]["_errors"].to_string().contains(why),
        "{items:#?}"
    );
    minion.call(&["pillar.get", "a", "default"]).fails(1, why);
}

fn status(master: &Master) -> Value {
    master.answer(&["git_pillar.status"]).as_object().unwrap().values().next().unwrap().clone()
}

#[test]
fn an_update_returns_once_every_master_serves_the_new_commit_also_after_a_force_push() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    let (first, name) = (repository.commit(&pillar_files(1)), format!("main {}", repository.url()));
    let [m1, m2] = fleet.cluster(from_main(&repository.url()));
    let web = minion(&fleet, &m2);
    assert_eq!(web.answer(&["pillar.items"]), expected_pillar(1));
    assert_eq!(m1.answer(&["git_pillar.update"]), json!({&name: false}));

    let second = repository.commit(&pillar_files(2));
    assert_eq!(web.answer(&["pillar.items"]), expected_pillar(1), "a refresh caused a fetch");
    assert_eq!(m1.answer(&["git_pillar.update"]), json!({&name: true}));
    assert_eq!(
        (web.answer(&["pillar.items"]), &status(&m2)["commit"]),
        (expected_pillar(2), &json!(second))
    );

    assert_eq!(m2.job(&["web", "pillar.revision"]), json!({"web": {&name: first}}));
    let third = repository.rewrite(&pillar_files(3));
    m1.answer(&["git_pillar.update", "branch=main"]);
    m2.job(&["web", "saltutil.refresh_pillar"]);
    assert_eq!(m2.job(&["web", "pillar.revision"]), json!({"web": {&name: third}}));
    assert_eq!(m2.job(&["web", "pillar.get", "b"]), json!({"web": 3}));
    m1.run(&["git_pillar.update", "branch=other"]).fails(1, "no remote has that branch");
}

#[test]
fn a_member_that_finds_a_new_commit_has_the_others_fetch_it() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(1));
    let mut masters = fleet.prepare_cluster::<2>(from_main(&repository.url()));
    masters[0].configure(json!({"git_pillar_update_interval": 0.2}));
    masters.iter_mut().for_each(|master| master.start());
    wait_until_formed(&masters.each_ref());
    for number in 2..4 {
        let commit = repository.commit(&pillar_files(number));
        wait_until("the other member to fetch", || status(&masters[1])["commit"] == commit);
    }
}

#[test]
fn commits_are_fetched_at_the_interval_and_the_mirror_stays_compact() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(0));
    let mut master = fleet.prepare_master("m1", from_main(&repository.url()));
    master.configure(json!({"git_pillar_update_interval": 0.01}));
    master.start();
    for number in 1..30 {
        repository.commit(&pillar_files(number));
        master
            .wait_for_answer(&["pillar.show_pillar"], |pillar| *pillar == expected_pillar(number));
    }
    let packs = faults::files(&master)
        .into_iter()
        .filter(|it| it.extension().is_some_and(|it| it == "pack"));
    assert!(packs.count() < 29);
}

#[test]
fn remotes_merge_in_order_with_their_roots_mountpoints_and_environments() {
    let fleet = Fleet::new();
    let (first, second) = (Repository::new(&fleet, "first"), Repository::new(&fleet, "second"));
    first.commit(&[
        ("pillar/top.sls", "{{ saltenv }}: {'*': [own, team.shared]}"),
        ("pillar/own.sls", "-> data/own.sls"),
        ("pillar/data/own.sls", "{own: main, last: first, env: {{ saltenv }}}"),
    ]);
    first.git(&["checkout", "-qb", "dev"]);
    first.commit(&[("pillar/top.sls", "dev: {'*': [own]}"), ("pillar/own.sls", "own: dev")]);
    second.commit(&[("shared.sls", "shared: 1")]);
    second.git(&["checkout", "-qb", "late"]);
    second.commit(&[("top.sls", "base: {'*': [late]}"), ("late.sls", "last: second")]);
    let (dynamic, url) = (format!("__env__ {}", first.url()), second.url());
    let others = [
        json!({format!("main {url}"): [{"mountpoint": "team"}]}),
        json!({format!("late {url}"): [{"env": "base"}]}),
    ];
    let mut master = fleet
        .master("m1", from_git(json!([{&dynamic: [{"root": "pillar"}]}, others[0], others[1]])));
    let web = minion(&fleet, &master);
    let base = json!({"own": "main", "last": "second", "env": "base", "shared": 1});
    assert_eq!(web.answer(&["pillar.items"]), base);
    assert_eq!(web.answer(&["pillar.items", "pillarenv=dev"]), json!({"own": "dev"}));
    web.call(&["pillar.get", "own", "pillarenv=qa"]).fails(1, "has no branch or tag qa");

    master.configure(from_git(json!([{&dynamic: [{"root": "pillar"}, {"fallback": "main"}]}, {format!("__env__ {url}"): [{"mountpoint": "team"}, {"fallback": "main"}]}])));
    master.restart();
    assert_eq!(web.answer(&["pillar.get", "env", "pillarenv=qa"]), "qa");
}

#[test]
fn anything_missing_or_broken_is_an_error_and_never_an_empty_pillar() {
    let fleet = Fleet::new();
    let url = format!("file://{}/pillar", fleet.dir().display());
    let master = fleet.master("m1", from_git(json!([{format!("main {url}"): [{"root": "p"}]}])));
    let web = minion(&fleet, &master);
    assert_no_pillar(&web, "no good commit");

    let repository = Repository::new(&fleet, "pillar");
    master.run(&["git_pillar.update"]).fails(1, "has no branch or tag main");
    assert!(status(&master)["error"].as_str().unwrap().contains("no branch"));
    assert_no_pillar(&web, "has no branch or tag main");
    let (top, a) = (("p/top.sls", TOP), ("p/a.sls", "a: 1"));
    for (files, why) in [
        (vec![("top.sls", TOP)], "has no directory p"),
        (vec![a], "has a top.sls"),
        (vec![top, a], "top.sls"),
        (vec![top, a, ("p/b.sls", "b: {{ oops(")], "b.sls"),
        (vec![top, a, ("p/b.sls", "-> ../outside.sls"), ("outside.sls", "b: 1")], "has an error"),
        (vec![top, a, ("p/b.sls", "-> /etc/hostname")], "has an error"),
    ] {
        repository.commit(&files);
        assert_eq!(
            master.run(&["git_pillar.update"]).code,
            i32::from(why.contains("no directory"))
        );
        assert_no_pillar(&web, why);
    }
    master.run(&["pillar.show_pillar"]).fails(1, "a link leads out of the root");
}

#[test]
fn an_invalid_remote_fails_startup_with_the_reason() {
    let fleet = Fleet::new();
    for (settings, why) in [
        (
            json!({"ext_pillar": [{"vault": "secret/salt"}]}),
            "no vault pillar without `pillar_python: true`",
        ),
        (from_git(json!([{"main /srv/p.git": [{"refspecs": "x"}]}])), "refspecs"),
        (from_git(json!([{"main /srv/p.git": [{"root": "../x"}]}])), "out of the root"),
        (
            from_git(json!([{"main http://127.0.0.1/p": [{"user": "u"}, {"password": "p"}]}])),
            "insecure_auth",
        ),
        (json!({"fileserver_backend": ["s3fs"]}), "s3fs"),
    ] {
        fleet.prepare_master("m1", settings).client("brine-master", &[]).fails(1, why);
    }
}
