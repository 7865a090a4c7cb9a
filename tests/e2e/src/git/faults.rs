//! Remotes that fail, mirrors that are damaged, and masters that are killed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Stdio;

use super::*;

type Harm = fn(&PathBuf);

pub(super) fn files(master: &Master) -> Vec<PathBuf> {
    let (mut dirs, mut files) = (vec![master.data_dir().join("git")], Vec::new());
    while let Some(dir) = dirs.pop() {
        for path in fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if path.is_dir() { dirs.push(path) } else { files.push(path) }
        }
    }
    files
}

#[test]
fn the_last_good_commit_is_served_across_a_restart_while_the_remote_is_away() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    let commit = repository.commit(&pillar_files(1));
    let mut master = fleet.master("m1", from_main(&repository.url()));
    master.answer(&["git_pillar.update"]);
    let away = fleet.dir().join("away");
    fs::rename(repository.path(), &away).unwrap();
    master.restart();
    master.wait_for_log("its last good commits are served");
    master.run(&["git_pillar.update"]).fails(1, "does not appear to be a git repository");
    assert_eq!(minion(&fleet, &master).answer(&["pillar.items"]), expected_pillar(1));
    assert!(status(&master)["commit"] == commit && status(&master)["error"].is_string());
    wait_until("one event", || master.events("brine/git/error").len() == 1);

    fs::rename(away, repository.path()).unwrap();
    master.answer(&["git_pillar.update"]);
    assert_eq!(status(&master)["error"], json!(null));
}

#[test]
fn a_remote_that_hangs_times_out() {
    let fleet = Fleet::new();
    let silent = TcpListener::bind(fleet.free_address()).unwrap();
    let mut master =
        fleet.prepare_master("m1", from_main(&format!("git://{}/p", silent.local_addr().unwrap())));
    master.configure(json!({"git_fetch_timeout": 0.3}));
    master.start();
    master.run(&["git_pillar.update"]).fails(1, "git was silent for 0.3 s");
}

#[test]
fn the_next_update_repairs_a_mirror_after_any_damage() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(0));
    let mut master = fleet.master("m1", from_main(&repository.url()));
    master.answer(&["git_pillar.update"]);
    let leave_lock = |path: &PathBuf| fs::write(path.with_extension("lock"), "").unwrap();
    let remove = |path: &PathBuf| fs::remove_file(path).unwrap();
    let garble =
        |path: &PathBuf| fs::remove_file(path).and_then(|()| fs::write(path, "garbage")).unwrap();
    let faults: [(&str, Harm); 7] = [
        ("heads/main", leave_lock),
        ("heads/main", garble),
        ("HEAD", remove),
        ("config", garble),
        (".pack", garble),
        (".idx", remove),
        ("state", garble),
    ];
    for (number, (ending, harm)) in faults.into_iter().enumerate() {
        master.kill();
        let harmed =
            files(&master).into_iter().filter(|path| path.to_string_lossy().ends_with(ending));
        assert!(harmed.inspect(harm).count() > 0, "no {ending}");
        repository.commit(&pillar_files(number + 1));
        master.start();
        master.answer(&["git_pillar.update"]);
        assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(number + 1), "{ending}");
    }
}

#[test]
fn a_silently_corrupted_object_is_never_served() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(1));
    let mut master = fleet.master("m1", from_main(&repository.url()));
    master.answer(&["git_pillar.update"]);
    master.kill();
    let pack = files(&master)
        .into_iter()
        .find(|path| path.extension().is_some_and(|it| it == "pack"))
        .unwrap();
    let (mut bytes, time) =
        (fs::read(&pack).unwrap(), pack.metadata().unwrap().modified().unwrap());
    let in_last_object = bytes.len() - 27;
    bytes[in_last_object] ^= 1;
    fs::remove_file(&pack).and_then(|()| fs::write(&pack, bytes)).unwrap();
    fs::File::open(&pack).unwrap().set_modified(time).unwrap();

    master.start();
    master.run(&["pillar.show_pillar"]).fails(1, "the mirror is damaged");
    wait_until("the mirror to mend itself", || master.run(&["pillar.show_pillar"]).code == 0);
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
}

#[test]
fn of_10_000_pillars_during_commits_force_pushes_and_kills_each_is_whole_or_an_error() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(0));
    let mut master = fleet.prepare_master("m1", from_main(&repository.url()));
    master.configure(json!({"git_pillar_update_interval": 0.05, "auth_events": false}));
    master.start();
    let mut minions = Vec::from_iter((0..200).map(|n| {
        fleet.prepare_minion(&format!("web{n}"), &[&master], json!({"pillar_mask_output": false}))
    }));
    minions.iter_mut().for_each(|minion| minion.spawn());
    let all_up = |master: &Master| {
        master.wait_for_answer(&["manage.up"], |up| up.as_array().unwrap().len() == 200)
    };
    all_up(&master);

    let (mut pillars, mut seen, mut rounds) = (0, BTreeSet::new(), 1..200);
    while pillars < 10_000 {
        let round = rounds.next().expect("too few pillars have come");
        let function = if round % 8 == 0 { "saltutil.refresh_pillar" } else { "pillar.items" };
        let mut job = master.command("brine");
        job.args(["--out=json", "--out-indent=-1", "-t", "60", "*", function])
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut job = job.spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
        // The rest of the fleet is in the middle of its refresh.
        let first = lines.next();
        if round % 3 == 0 {
            repository.rewrite(&pillar_files(round))
        } else {
            repository.commit(&pillar_files(round))
        };
        if round % 17 == 0 {
            master.restart();
            all_up(&master);
        }
        for line in first.into_iter().chain(lines).filter(|_| function == "pillar.items") {
            for pillar in
                serde_json::from_str::<Value>(&line).unwrap().as_object().unwrap().values()
            {
                let Some(number) = pillar["a"].as_u64() else {
                    assert!(pillar.is_string() || pillar["_errors"][0].is_string(), "{pillar}");
                    continue;
                };
                assert_eq!(*pillar, expected_pillar(number as usize));
                pillars += 1;
                seen.insert(number);
            }
        }
        job.wait().unwrap();
    }
    assert!(seen.len() > 3, "the commits were not followed: {seen:?}");
}

#[test]
fn a_deleted_mirror_directory_is_recreated_and_a_wrong_root_is_reported() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(1));
    let mut settings = from_main(&repository.url());
    settings["fileserver_backend"] = json!(["gitfs"]);
    settings["gitfs_remotes"] = json!([{repository.url(): [{"base": "main"}, {"root": "nosuch"}]}]);
    let master = fleet.master("m1", settings);
    master.run(&["fileserver.update"]).fails(1, "has no directory nosuch");
    // Remove it atomically, since a fetch may be writing there.
    std::fs::rename(master.data_dir().join("git"), fleet.dir().join("deleted")).unwrap();
    repository.commit(&pillar_files(2));
    master.answer(&["git_pillar.update"]);
    assert_eq!(master.answer(&["pillar.show_pillar", "web"]), expected_pillar(2));

    let leaky = fleet.prepare_master("m2", from_main("HTTP://bob:se/cret@127.0.0.1:1/p.git"));
    let refusal = leaky.client("brine-master", &["--check-config"]).fails(1, "percent-encode");
    assert!(!refusal.stderr.contains("cret"), "{refusal:?}");
}
