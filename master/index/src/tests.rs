use std::fs;
use std::path::Path;

use brine_wire::value::{Map, Value, json};

use super::builder::Capacity;
use super::fixture::{Fixture, Records, compound, scope};
use super::*;

fn records(numbers: std::ops::Range<u32>, edition: u32) -> Records {
    numbers
        .map(|n| (format!("vm-{n:04}"), json!({"edition": edition, "odd": n % 2 == 1})))
        .collect()
}

fn count(snapshot: &Snapshot, target: &str) -> u64 {
    snapshot.select(&compound(target), &mut QueryCost::default()).unwrap().len()
}

/// Stores a chunk large enough to get its own file, and returns it with that file's path.
fn large_chunk(fixture: &mut Fixture, minion: &str) -> (Inventory, std::path::PathBuf) {
    let mut random = fastrand::Rng::with_seed(3);
    let noise: String = (0..40_000).map(|_| random.alphanumeric()).collect();
    let inventory = [(scope(minion, "vm"), vec![("big".to_owned(), json!({"noise": noise}))])];
    let (_, inventory) = fixture.store(&inventory).remove(0);
    let file = fixture.dir.path().join("chunks").join(inventory[0].name().hash.to_string());
    (inventory, file)
}

#[test]
fn an_inventory_is_invisible_until_it_is_published_and_then_replaces_the_old() {
    let (mut fixture, vms) = (Fixture::default(), scope("a", "vm"));
    fixture.register(&vms, records(0..100, 1));
    let next = [(vms.clone(), fixture.stage(&vms, records(50..120, 2)))];
    assert!(fixture.writer().prepare(&next, true)[0].is_ok());
    fixture.finish_merges();
    let editions = |snapshot: &Snapshot| ["G@edition:1", "G@edition:2"].map(|t| count(snapshot, t));
    assert_eq!(editions(&fixture.snapshot()), [100, 0]);
    fixture.writer().publish(next.into());
    assert_eq!(editions(&fixture.snapshot()), [0, 70]);
}

#[test]
fn a_duplicate_id_in_one_inventory_is_reported() {
    let mut fixture = Fixture::default();
    let mut twice = records(0..200, 1);
    twice.extend(records(7..8, 2));
    let mut group =
        fixture.store(&[(scope("a", "vm"), twice), (scope("b", "vm"), records(0..200, 1))]);
    let first = group[1].1[0].clone();
    group.push((scope("b", "vm"), [first.clone(), first].into()));
    let outcomes = fixture.writer().prepare(&group, true);
    assert!(matches!(&outcomes[0], Err(PrepareError::DuplicateId(id)) if id == "vm-0007"));
    assert!(outcomes[1].is_ok());
    assert!(matches!(&outcomes[2], Err(PrepareError::DuplicateId(id)) if id == "vm-0000"));
    assert!(fixture.writer().prepare(&group, false).iter().all(Result::is_ok));
}

#[test]
fn a_restart_and_an_unchanged_inventory_write_nothing() {
    let (mut fixture, vms) = (Fixture::default(), scope("a", "vm"));
    fixture.register(&vms, records(0..200, 1));
    let files = fixture.files();
    fixture.reopen();
    fixture.register(&vms, records(0..200, 1));
    fixture.finish_merges();
    assert_eq!(fixture.files(), files);
    assert_eq!(count(&fixture.snapshot(), "G@odd:true"), 100);
}

#[test]
fn a_damaged_truncated_missing_or_newer_file_is_rebuilt() {
    fn edit(path: &Path, change: impl Fn(&mut Vec<u8>)) {
        let mut bytes = fs::read(path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    let corruptions: [fn(&Path); 5] = [
        |path| edit(path, |bytes| bytes[300] ^= 1),
        |path| edit(path, |bytes| bytes.truncate(bytes.len() / 2)),
        |path| edit(path, Vec::clear),
        |path| fs::remove_file(path).unwrap(),
        |path| {
            edit(path, |bytes| {
                bytes["brine segment ".len()] += 1;
                let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
                *checksum = crc32fast::hash(body).to_le_bytes();
            });
        },
    ];
    for corrupt in corruptions {
        let mut fixture = Fixture::default();
        fixture.register(&scope("a", "vm"), records(0..130, 1));
        fixture.close();
        let mut intact = fixture.files();
        let corrupted = intact.pop_first().unwrap();
        corrupt(&corrupted);
        assert_eq!(fixture.reopen(), []);
        assert_eq!(count(&fixture.snapshot(), "G@odd:true and vm-0*"), 65);
        assert!(!corrupted.exists() && intact.is_subset(&fixture.files()));
    }
}

#[test]
fn a_change_to_any_block_of_an_open_segment_gives_the_right_answer_or_an_error() {
    let mut fixture = Fixture::with_capacity(Capacity::DEFAULT, 1000);
    let record = |n| (format!("vm-{n}"), json!({"rack": n % 50, "serial": format!("s{}", n * 7)}));
    fixture.register(&scope("a", "vm"), (0..3000).map(record).collect());
    let targets = ["*", "G@rack:7", "G@serial:*77*", "vm-12*", "L@vm-5,vm-2999", "not G@rack:1*"];
    let answers = |fixture: &Fixture| targets.map(|text| fixture.ids(text));
    let right = answers(&fixture).map(Result::unwrap);
    let path = fixture.files().pop_first().unwrap();
    let (intact, mut errors) = (fs::read(&path).unwrap(), 0);
    for at in (0..intact.len()).step_by(1000) {
        let mut changed = intact.clone();
        changed[at] ^= 1;
        fs::write(&path, changed).unwrap();
        for (answer, right) in answers(&fixture).iter().zip(&right) {
            match answer {
                Ok(answer) => assert_eq!(answer, right),
                Err(error) => errors += usize::from(error.is_damaged()),
            }
        }
    }
    assert!(errors > 50, "{errors}");
    fs::write(&path, "").unwrap();
    fixture.finish_merges();
    assert_eq!(answers(&fixture).map(Result::unwrap), right);
    assert!(!path.exists());
}

#[test]
fn an_unreadable_chunk_affects_only_its_own_scope() {
    let mut fixture = Fixture::default();
    let (inventory, file) = large_chunk(&mut fixture, "a");
    fixture.publish(vec![(scope("a", "vm"), inventory)]);
    fs::write(file, "rot").unwrap();
    for minion in ["b", "c", "d"] {
        fixture.register(&scope(minion, "vm"), records(0..1, 1));
    }
    fixture.finish_merges();
    assert_eq!((fixture.files().len(), count(&fixture.snapshot(), "*")), (2, 4));
    fixture.close();
    fs::remove_dir_all(fixture.index_dir()).unwrap();
    assert_eq!(fixture.reopen(), [scope("a", "vm")]);
    assert_eq!(count(&fixture.snapshot(), "not M@a"), 3);
    let error = fixture.snapshot().select(&compound("*"), &mut QueryCost::default()).err().unwrap();
    assert!(error.to_string().contains("type vm of minion a is damaged"), "{error}");
    fixture.register(&scope("a", "vm"), records(0..1, 1));
    assert_eq!(count(&fixture.snapshot(), "*"), 4);
}

#[test]
fn a_segment_that_cannot_be_written_fails_the_inventory_and_the_next_try_succeeds() {
    let (mut fixture, vms) = (Fixture::default(), scope("a", "vm"));
    fs::remove_dir(fixture.index_dir()).unwrap();
    fs::write(fixture.index_dir(), "not a directory").unwrap();
    let group = vec![(vms.clone(), fixture.stage(&vms, records(0..100, 1)))];
    let outcome = fixture.writer().prepare(&group, true).remove(0);
    assert!(matches!(outcome, Err(PrepareError::Storage(why)) if why.contains("cannot write")));
    fs::remove_file(fixture.index_dir()).unwrap();
    fixture.publish(group);
    assert_eq!(count(&fixture.snapshot(), "*"), 100);
}

#[test]
fn abandoned_and_removed_inventories_leave_no_file() {
    let (mut fixture, vms) = (Fixture::default(), scope("a", "vm"));
    let (inventory, chunk_file) = large_chunk(&mut fixture, "a");
    fixture.publish(vec![(vms.clone(), inventory)]);
    drop(fixture.stage(&vms, records(0..100, 1)));
    fixture.register(&vms, Vec::new());
    fixture.finish_merges();
    assert_eq!(fixture.files().len(), 0);
    assert!(!chunk_file.exists());
}

#[test]
fn a_half_dead_segment_is_compacted() {
    let mut fixture = Fixture::with_capacity(Capacity::DEFAULT, 1000);
    let group = fixture
        .store(&[(scope("a", "vm"), records(0..900, 1)), (scope("b", "vm"), records(0..9, 1))]);
    fixture.publish(group);
    let bytes = |fixture: &Fixture| {
        fixture.files().iter().map(|f| f.metadata().unwrap().len()).sum::<u64>()
    };
    let before = bytes(&fixture);
    fixture.register(&scope("a", "vm"), Vec::new());
    fixture.finish_merges();
    assert!(bytes(&fixture) < before / 10);
    assert_eq!(count(&fixture.snapshot(), "*"), 9);
}

#[test]
fn ten_thousand_small_scopes_end_in_a_handful_of_files() {
    let mut fixture = Fixture::with_capacity(Capacity::DEFAULT, 1000);
    let small = |n| (scope(&format!("m{n}"), "vm"), records(n..n + 1, 1));
    for group in fixture.store(&Vec::from_iter((0..10_000).map(small))).chunks(100) {
        fixture.publish(group.to_vec());
    }
    fixture.finish_merges();
    // Up to three segments remain in each of the four tiers that these sizes reach.
    assert!(fixture.files().len() <= 12, "{} files", fixture.files().len());
    assert_eq!(fixture.ids("G@odd:true and M@m999?").unwrap().len(), 5);
    assert_eq!(fixture.ids("*").unwrap().len(), 10_000);
}

#[test]
fn snapshots_stay_consistent_during_registration_and_merging() {
    let (mut fixture, vms) = (Fixture::default(), scope("a", "vm"));
    fixture.register(&vms, records(0..50, 0));
    let (first, index) = (fixture.snapshot(), fixture.writer().index());
    std::thread::scope(|threads| {
        let registering = threads.spawn(|| {
            for edition in 1..20 {
                fixture.register(&vms, records(0..50, edition));
                fixture.register(&scope(&format!("m{edition}"), "disk"), records(0..3, 99));
                fixture.finish_merges();
            }
        });
        while !registering.is_finished() {
            let snapshot = index.snapshot();
            let edition = &snapshot.find(&vms.rtype, "vm-0049").unwrap()[0].1["edition"];
            assert_eq!(count(&snapshot, &format!("G@edition:{edition}")), 50);
            assert_eq!(count(&snapshot, "T@vm"), 50);
            std::thread::yield_now();
        }
    });
    assert_eq!((count(&first, "G@edition:0"), count(&first, "*")), (50, 50));
    assert_eq!(first.find(&vms.rtype, "vm-0001").unwrap()[0].1["edition"], 0);
}

#[test]
fn grains_beyond_the_builders_memory_limit_are_still_found() {
    let mut fixture =
        Fixture::with_capacity(Capacity { heap_bytes: 20_000, ..Capacity::DEFAULT }, 1000);
    let mut wide: Map = (0..2000).map(|n| (format!("k{n}"), Value::from(n))).collect();
    wide.insert("ipv4", json!(["10.0.0.1"]));
    let inventory = vec![("wide".into(), wide.into()), ("Late".into(), json!({"k1999": 0}))];
    fixture.register(&scope("a", "vm"), inventory);
    assert_eq!(fixture.ids("G@k0:0 and G@k1999:1999 and S@10.0.0.0/8").unwrap(), ["wide"]);
    assert_eq!(fixture.ids("G@resource_id:late and not G@k1999:1999").unwrap(), ["Late"]);
    let bytes = fixture.files().first().unwrap().metadata().unwrap().len();
    assert!(bytes < 30_000, "{bytes} bytes");
}
