//! A truncated or corrupted file is repaired or named in an error, and never served.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use brine_runtime::storage::Format;

use super::fixture::{Fixture, archive_of_this_release, is_database, returns_of};
use super::*;

fn truncate_file(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

fn empty(path: &Path) {
    fs::write(path, "").unwrap();
}

/// Leaves the header intact, since damage there is the easiest to detect.
fn flip_bits(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let start = if is_database(path) { 4096 + 200 } else { bytes.len().min(60) * 2 / 3 };
    bytes.iter_mut().skip(start).step_by(101).for_each(|byte| *byte ^= 2);
    fs::write(path, bytes).unwrap();
}

/// The files whose damage stops their daemon from starting. The error must name them.
fn fatal_files(damage: fn(&Path)) -> BTreeSet<PathBuf> {
    let (mut tried, mut fatal) = (BTreeSet::new(), BTreeSet::new());
    let mut files = Fixture::unpack(&archive_of_this_release()).files();
    files.retain(|(path, format, _)| {
        // Only the last file of an outbox is needed at startup.
        let is_outbox = format.name == Format::OUTBOX.name;
        let is_named = is_database(path) || format.name == Format::SECRET_KEY.name;
        let kind = if is_outbox { Some(path.clone()) } else { is_named.then(|| name(path)) };
        tried.insert((format.name, kind))
    });
    for (path, ..) in files {
        let mut fixture = Fixture::unpack(&archive_of_this_release());
        damage(&path);
        let owner = fixture.owner(&path);
        owner.spawn();
        let has_started = |log: String| log.contains("is listening") || log.contains("has started");
        wait_until("a start or an end", || owner.has_died() || has_started(owner.log()));
        if owner.has_died() {
            assert_eq!(owner.wait_for_exit(), Some(1), "{}", owner.log());
            assert!(owner.log().contains(name(&path).to_str().unwrap()), "{}", owner.log());
            fatal.insert(name(&path));
        }
    }
    fatal
}

fn name(path: &Path) -> PathBuf {
    path.file_name().unwrap().into()
}

fn assert_survives(damage: fn(&Path)) {
    let fatal = fatal_files(damage);
    let databases = ["keys.redb", "consensus.redb", "registry.redb", "jobs.redb", "events.redb"];
    for name in databases.into_iter().chain(["cluster", "store-id"]) {
        assert!(fatal.contains(Path::new(name)), "{name}: {fatal:?}");
    }
    assert!(fatal.iter().any(|name| name.extension().is_some_and(|it| it == "key")), "{fatal:?}");
    // Damage all the other files at once, in every copy. An unreadable pinned key would lock its
    // minion out.
    let mut fixture = Fixture::unpack(&archive_of_this_release());
    let mut find = Command::new("find");
    let found =
        Outcome::of(find.arg(fixture.fleet.dir()).args(["-type", "f", "-path", "*/var/*"])).ok();
    let is_spared = |path: &&Path| fatal.contains(&name(path));
    found.stdout.lines().map(Path::new).filter(|path| !is_spared(path)).for_each(damage);

    fixture.start_masters();
    let Fixture { web, db, masters: [m1, _], .. } = &mut fixture;
    let oslo =
        |master: &Master| master.brine(&["--out=json", "--preview-target", "-G", "oslo:True"]);
    let right =
        Value::from_iter(BTreeSet::from_iter((0..5000).step_by(2).map(|n| format!("vm{n}"))));
    let first = oslo(m1);
    assert!(first.stderr.contains("damaged") || first.json() == right, "{}", first.stderr);
    m1.run(&["pillar.show_pillar", "db"]).fails(1, "");
    web.start();
    db.start();
    wait_until("the inventory to be mended", || {
        oslo(m1).stdout.parse::<Value>().is_ok_and(|it| it == right)
    });
    web.wait_for_log("damaged");
    assert_eq!(m1.job(&["-L", "web,db", "test.ping"]), json!({"web": true, "db": true}));
    web.answer(&["--timeout=60", "event.send", "app/cause", "n=3"]);
    assert!([vec![1, 3], vec![1, 2, 3]].contains(&numbers(m1, "app/*")));
    assert!(returns_of(m1, "late").is_empty());
    wait_until("the reaction to be refused", || {
        m1.events("salt/job/*/ret/web")
            .iter()
            .any(|(_, it)| it["return"].to_string().contains("reactions.redb"))
    });
}

/// Only one fixture exists at a time, so separate tests would keep threads waiting for it.
#[test]
fn truncated_files_flipped_bits_and_empty_files_are_survived() {
    eprintln!("truncated files");
    assert_survives(truncate_file);
    eprintln!("flipped bits");
    assert_survives(flip_bits);
    eprintln!("empty files");
    assert_survives(empty);
}

#[test]
fn a_master_does_not_start_without_one_of_its_databases() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    master.stop();
    let databases =
        ["keys", "consensus", "events/events", "registry/registry", "banks/jobs", "banks/mine"];
    for name in databases.map(|name| format!("{name}.redb")) {
        let (path, aside) = (master.data_dir().join(&name), master.data_dir().join("aside"));
        fs::rename(&path, &aside).unwrap();
        master.client("brine-master", &[]).fails(1, &format!("{name} is missing"));
        fs::rename(aside, path).unwrap();
    }
    fs::remove_dir_all(master.data_dir().join("registry")).unwrap();
    master.client("brine-master", &[]).fails(1, "brine-master --reset registry");
    master.client("brine-master", &["--reset", "registry"]).ok();
    master.start();
}
