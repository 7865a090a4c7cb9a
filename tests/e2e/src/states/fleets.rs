//! States on many minions at once.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use brine_harness::{Fleet, Repository, StateRun, wait_until};
use serde_json::json;

const SUDO: &str = "{% set home = pillar.homes ~ '/' ~ grains.id %}
sudoers:
  file.managed:
    - name: {{ home }}
    - source: salt://sudoers.jinja
    - template: jinja
    - mode: 440
    - check_cmd: grep -qx '# end NUMBER'
";

/// The files of commit `number`. Each contains the number, and every seventh commit has a broken
/// pillar.
fn commit_files(number: usize, homes: &Path) -> Vec<(&'static str, String)> {
    let broken = if number % 7 == 6 { "{{ oops }}" } else { "" };
    let files = [
        ("pillar/top.sls", "base: {'*': [users, groups]}".into()),
        ("pillar/users.sls", format!("homes: {}\nuser: uNUMBER", homes.display())),
        ("pillar/groups.sls", format!("group: gNUMBER{broken}")),
        ("salt/sudo.sls", SUDO.into()),
        ("salt/end.jinja", "# end NUMBER".into()),
        ("salt/sudoers.jinja", "# NUMBER\n{{ pillar.user }} ALL=ALL\n%{{ pillar.group }} ALL=ALL\n{% include 'end.jinja' %}\n".into()),
    ];
    files
        .map(|(path, text): (_, String)| (path, text.replace("NUMBER", &number.to_string())))
        .into()
}

/// The number of the commit that a complete file came from.
#[track_caller]
fn commit_of(text: &str) -> usize {
    let n = text.lines().next().and_then(|line| line.strip_prefix("# ")?.parse().ok()).expect(text);
    assert_eq!(text, format!("# {n}\nu{n} ALL=ALL\n%g{n} ALL=ALL\n# end {n}\n"));
    n
}

#[test]
fn sudoers_on_50_minions_is_always_whole_and_from_one_commit_while_commits_land_and_the_remote_goes()
 {
    let fleet = Fleet::new();
    let (repository, homes) = (Repository::new(&fleet, "config"), fleet.dir().join("homes"));
    fs::create_dir(&homes).unwrap();
    let (mut commits, url) = (vec![repository.commit(&commit_files(0, &homes))], repository.url());
    let master = fleet.master("m1", json!({
        "ext_pillar": [{"git": [{format!("main {url}"): [{"root": "pillar"}]}]}], "git_pillar_base": "main", "pillar_roots": {},
        "fileserver_backend": ["gitfs"], "gitfs_remotes": [{&url: [{"root": "salt"}]}], "gitfs_base": "main",
        "git_pillar_update_interval": 0.05, "auth_events": false,
    }));
    let mut minions = Vec::from_iter(
        (0..50).map(|n| fleet.prepare_minion(&format!("web{n}"), &[&master], json!({}))),
    );
    minions.iter_mut().for_each(|minion| minion.spawn());
    master.wait_for_answer(&["manage.up"], |up| up.as_array().unwrap().len() == 50);
    let read = |id: &str| fs::read_to_string(homes.join(id)).ok();

    let (mut applied, mut refused, mut seen) = (0, 0, BTreeSet::new());
    let away = fleet.dir().join("away");
    while applied < 400 || refused == 0 {
        assert!(commits.len() < 300, "{applied} runs have ended, and {refused} were refused");
        let has_ended = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("the job", || {
                    minions
                        .iter()
                        .filter_map(|minion| read(minion.id()))
                        .for_each(|text| _ = commit_of(&text));
                    has_ended.load(Ordering::Relaxed)
                });
            });
            let job = scope.spawn(|| {
                master.brine(&["--static", "--out=json", "-t", "60", "*", "state.apply", "sudo"])
            });
            commits.push(repository.commit(&commit_files(commits.len(), &homes)));
            if commits.len() % 3 == 0 {
                fs::rename(repository.path(), &away).unwrap();
            }
            master.run(&["git_pillar.update"]);
            let outcome = job.join().unwrap();
            has_ended.store(true, Ordering::Relaxed);
            outcome
        });
        let _ = fs::rename(&away, repository.path());
        for (id, answer) in outcome.json().as_object().unwrap() {
            if answer.is_array() {
                assert!(answer[0].as_str().unwrap().contains("there is no pillar"), "{answer}");
                refused += 1;
                continue;
            }
            let run = StateRun::new(answer, outcome.clone());
            let (result, number) = (run.result("sudoers"), commit_of(&read(id).unwrap()));
            let commit = &commits[number];
            let revision = json!({"pillar": {format!("main {url}"): commit}, "files": {format!("base {url}"): commit}});
            assert_eq!(
                (&result["result"], &result["__revision__"]),
                (&json!(true), &revision),
                "{result}"
            );
            applied += 1;
            seen.insert(number);
        }
    }
    assert!(seen.len() > 3, "the commits were not followed: {seen:?}");
    assert_eq!(fs::read_dir(&homes).unwrap().count(), 50, "a draft was left");
}

#[test]
fn a_run_reads_from_one_commit_throughout() {
    let fleet = Fleet::new();
    let (repository, dir) = (Repository::new(&fleet, "states"), fleet.dir().display());
    let sls = format!(
        "wait: {{cmd.run: [name: 'touch began; until [ -e go ]; do sleep 0.02; done', cwd: {dir}, timeout: 90]}}
late: {{module.run: [cp.get_file_str: ['salt://late']]}}"
    );
    let first = repository.commit(&[("app.sls", sls.as_str()), ("late", "first")]);
    let master = fleet.master("m1", json!({"fileserver_backend": ["gitfs"], "gitfs_remotes": [repository.url()], "gitfs_base": "main"}));
    let minion = fleet.prepare_minion("web", &[&master], json!({}));
    let shown = std::thread::scope(|scope| {
        let run = scope.spawn(|| minion.call(&["--timeout=30", "state.apply", "app"]));
        wait_until("the run", || fleet.dir().join("began").exists());
        repository.rewrite(&[("late", "second")]);
        master.answer(&["fileserver.update"]);
        assert_eq!(minion.answer(&["--timeout=30", "cp.get_file_str", "salt://late"]), "second");
        fleet.write("go", "");
        run.join().unwrap().ok().stdout
    });
    assert!(shown.contains("cp.get_file_str:\n                  first\n"), "{shown}");
    assert!(
        shown.ends_with(&format!("Files from: {first} of base {}\n", repository.url())),
        "{shown}"
    );
}

#[test]
fn the_manuals_example_brings_up_three_units_and_initialises_them_once() {
    let fleet = Fleet::new();
    let [store, homes, pillar] = ["store", "homes", "pillar"].map(|name| fleet.dir().join(name));
    fs::create_dir(&store).unwrap();
    let values = json!({"ledger": {"store": store, "homes": homes}}).to_string();
    brine_harness::write_tree(&pillar, [("top.sls", "base: {'*': [a]}"), ("a.sls", &values)]);
    let tree = brine_harness::repo_path("docs/examples/ledger").canonicalize().unwrap();
    let master = fleet
        .master("m1", json!({"file_roots": {"base": [tree]}, "pillar_roots": {"base": [pillar]}}));
    master.answer(&["plan.set", "ledger", "units=3", "tgt=G@role:ledger"]);
    let unit = |id| fleet.minion(id, &[&master], json!({"grains": {"role": "ledger"}}));
    let apply = |id| master.job(&[id, "state.apply"]);

    let early = ["db2", "db1"].map(unit);
    let hasty = ["--timeout=30", "state.single", "plan.ready", "ledger", "timeout=0"];
    early[0].call(&hasty).ok();
    early[0].call(&[&hasty[..], &["until=complete"]].concat()).fails(1, "2 of 3 units");
    assert!(early[0].call(&["state.apply", "test=True"]).ok().stdout.contains("Would wait"));
    assert!(!homes.exists());
    let _last = std::thread::scope(|scope| {
        scope.spawn(|| apply("db*"));
        wait_until("the early units", || ["db1", "db2"].iter().all(|id| homes.join(id).exists()));
        assert!(!store.join("initialised").exists());
        let last = unit("db3");
        apply("db3");
        last
    });
    for id in ["db1", "db2", "db3"] {
        assert_eq!(
            fs::read_to_string(homes.join(id).join("ledger.conf")).unwrap(),
            format!("unit = {id}\nunits = 3\n")
        );
        assert!(homes.join(id).join("started").exists());
    }

    master.key(&["-y", "-d", "db2"]).ok();
    let _successor = unit("db4");
    for (id, answer) in apply("db*").as_object().unwrap() {
        let changed =
            answer.as_object().unwrap().values().filter(|result| result["changes"] != json!({}));
        assert_eq!(changed.count(), if id == "db4" { 2 } else { 0 }, "{answer}");
    }
    assert_eq!(fs::read_to_string(store.join("initialised")).unwrap(), "db2\n");
}
