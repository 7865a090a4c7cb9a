//! Data stored by a release opens in every later one, and data from a later release is left
//! untouched.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use brine_runtime::storage::{Format, VERSIONS};

use super::fixture::{Fixture, archive_of_this_release, is_database};
use super::*;

fn set_version(path: &Path, format: Format, version: u32) {
    if is_database(path) {
        let database = redb::Database::open(path).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(VERSIONS).unwrap().insert(format.name, version).unwrap();
        return transaction.commit().unwrap();
    }
    let bytes = fs::read(path).unwrap();
    let header = Format { version, ..format }.header();
    fs::write(path, [header.as_bytes(), &bytes[header.len()..]].concat()).unwrap();
}

#[test]
fn every_fixture_opens_whole_and_they_hold_every_format() {
    if is_rewriting() {
        let mut fixture = Fixture::new();
        fixture.populate().expect("making a fixture needs sshd");
        let parts = ["m1", "m2", "web", "db"].map(|it| [format!("{it}/etc"), format!("{it}/var")]);
        let (archive, parts) = (archive_of_this_release(), parts.concat());
        Outcome::of(fixture.tar().arg("-czf").arg(archive).arg("roster").args(parts)).ok();
    }
    let mut held = BTreeSet::new();
    for archive in fs::read_dir(repo_path("tests/fixtures")).unwrap().map(|it| it.unwrap().path()) {
        Fixture::unpack(&archive).assert_intact();
        let files = Fixture::unpack(&archive).files();
        held.extend(files.into_iter().map(|(_, format, version)| (format.name, version)));
    }
    let missing =
        Vec::from_iter(Format::ALL.iter().filter(|it| !held.contains(&(it.name, it.version))));
    assert!(missing.is_empty(), "no fixture has {missing:?}; see docs/dev/contributing.md");
}

#[test]
fn a_master_that_is_killed_while_it_migrates_loses_nothing() {
    let mut fixture = Fixture::unpack(&repo_path("tests/fixtures/0.1.0.tar.gz"));
    for master in &mut fixture.masters {
        // Kill each start as soon as it has touched the next file to migrate.
        for name in ["keys.redb", "events/events.redb", "banks/jobs.redb", "banks/pillar.redb"] {
            let path = master.data_dir().join(name);
            let modified = || path.metadata().unwrap().modified().unwrap();
            let before = modified();
            master.spawn();
            while modified() == before {
                assert!(!master.has_died());
                std::thread::yield_now();
            }
            master.kill();
        }
    }
    fixture.assert_intact();
    fixture.stop();
    for (path, format, version) in fixture.files() {
        let is_masters = fixture.masters.iter().any(|master| path.starts_with(master.dir()));
        assert!(!is_masters || !is_database(&path) || version == format.version, "{path:?}");
    }
}

#[test]
fn a_later_version_of_any_format_is_refused_and_left_as_it_is() {
    let mut fixture = Fixture::unpack(&archive_of_this_release());
    let mut tried = BTreeSet::new();
    for (path, format, version) in fixture.files().into_iter().filter(|it| tried.insert(it.1.name))
    {
        set_version(&path, format, version + 1);
        let before = fs::read(&path).unwrap();
        // A minion reads its pinned master keys only once a master answers.
        let is_pin = [Format::PUBLIC_KEY.name, Format::KEY_ROTATIONS.name].contains(&format.name);
        if is_pin {
            fixture.masters.iter_mut().for_each(|master| master.start());
        }
        let owner = fixture.owner(&path);
        if format.name == Format::PUBLIC_KEY.name {
            owner.configure(
                json!({"master": path.file_stem().unwrap().to_str(), "master_type": null}),
            );
        }
        owner.spawn();
        let refusal = owner.wait_for_log("a later release wrote it");
        assert!(refusal.contains(path.to_str().unwrap()), "{refusal}");
        assert!(is_pin || owner.wait_for_exit() == Some(1));
        owner.kill();
        assert!(fs::read(&path).unwrap() == before, "{} was changed", path.display());
        if is_pin {
            drop(fixture);
            fixture = Fixture::unpack(&archive_of_this_release());
        } else {
            set_version(&path, format, version);
        }
    }
    assert_eq!(tried.len(), Format::ALL.len());
}
