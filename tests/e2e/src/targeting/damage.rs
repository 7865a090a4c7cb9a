//! Damage to the index and to the chunks of a master that is running.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use brine_harness::{Fleet, Master, Minion, Outcome, wait_until};
use serde_json::{Value, json};

use crate::inventories::{chunk_files, corrupt_file, from_file, vms};

const VMS: u32 = 3000;

fn open(path: &Path) -> Option<(File, u64)> {
    let file = File::options().write(true).open(path).ok()?;
    let len = file.metadata().ok()?.len();
    Some((file, len))
}

/// Ways to damage a file. Each does nothing if a merge has just deleted it.
const CORRUPTIONS: [fn(&Path); 5] = [
    |path| drop(open(path).map(|(file, len)| file.write_all_at(&[0; 4096], len / 50))),
    |path| drop(open(path).map(|(file, len)| file.write_all_at(&[0xfe], len / 20))),
    |path| drop(open(path).map(|(file, len)| file.set_len(len / 3))),
    |path| drop(open(path).map(|(file, _)| file.set_len(0))),
    |path| drop(fs::remove_file(path)),
];

fn index_dir(master: &Master) -> PathBuf {
    master.data_dir().join("registry/index")
}

fn segments(master: &Master) -> Vec<PathBuf> {
    let files = index_dir(master).read_dir().into_iter().flatten();
    files.map(|file| file.unwrap().path()).collect()
}

fn with_vms(fleet: &Fleet, master: &Master) -> Minion {
    let file = fleet.write("vms", vms(0..VMS / 2, "red") + &vms(VMS / 2..VMS, "blue"));
    let minion = fleet.minion("edge", &[master], from_file(&file));
    master.wait_for_count(json!({"vm": VMS}));
    minion
}

fn ask_all(master: &Master) -> [Outcome; 7] {
    let preview = |target| master.brine(&["--preview-target", "--out=json", "-C", target]);
    [
        preview("G@colour:red"),
        preview("not G@serial:*ab* and vm-1*"),
        master.run(&["--out=json", "resource.count", "tgt=G@serial:*"]),
        master.run(&["--out=json", "resource.show_grains", "vm", "vm-7"]),
        master.run(&["--out=json", "resource.count", "tgt=T@vm", "by=colour"]),
        master.run(&["--out=json", "resource.query", "SELECT max(serial) FROM vm"]),
        master.run(&["--out=json", "resource.list", "tgt=vm-2900", "fields=colour,serial"]),
    ]
}

fn answers(master: &Master) -> [Value; 7] {
    ask_all(master).map(|outcome| outcome.ok().json())
}

#[test]
fn a_damaged_index_gives_the_right_answer_and_is_rebuilt_without_a_restart() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _minion = with_vms(&fleet, &master);
    let right = answers(&master);
    assert_eq!(right[0].as_array().unwrap().len(), 1500);
    let job = ["-C", "vm-29? or edge", "test.ping"];
    let pinged = master.job(&job);

    for (round, corrupt) in CORRUPTIONS.into_iter().chain(CORRUPTIONS).enumerate() {
        let harmed = segments(&master);
        harmed.iter().for_each(|path| corrupt(path));
        // Either one may be the first to detect the damage.
        if round < CORRUPTIONS.len() {
            assert_eq!(master.job(&job), pinged, "{round}");
        }
        assert_eq!(answers(&master), right, "{round}");
        wait_until("new segments", || {
            harmed.iter().all(|path| !path.exists()) && !segments(&master).is_empty()
        });
        master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
    }

    fs::remove_dir_all(index_dir(&master)).unwrap();
    assert_eq!(answers(&master), right);
    wait_until("a new folder, with no query", || !segments(&master).is_empty());
    master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
    assert!(!master.has_died() && !master.log().contains("panicked"));
}

#[test]
fn a_damaged_chunk_is_an_error_until_it_is_sent_again_and_spares_other_targets() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _other = fleet.minion("other", &[&master], json!({"grains": {"role": "db"}}));
    let mut minion = with_vms(&fleet, &master);
    let right = answers(&master);
    let recover = |master: &Master, minion: &mut Minion| {
        minion.start();
        wait_until("the repair", || ask_all(master).iter().all(|outcome| outcome.code == 0));
        master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
        assert_eq!(answers(master), right);
    };
    let assert_right_or_refused = |master: &Master| {
        let outcomes = ask_all(master);
        for (outcome, right) in outcomes.iter().zip(&right) {
            match outcome.code {
                0 => assert_eq!(outcome.json(), *right),
                _ => drop(outcome.clone().fails(1, "is damaged")),
            }
        }
        master.run(&["resource.list", "format=jsonl"]).fails(1, "is damaged");
        assert_eq!(master.preview(&["-C", "T@minion and G@role:db"]), ["other"]);
        assert_eq!(master.job(&["other", "test.ping"]), json!({"other": true}));
        assert_ne!(master.answer(&["status"])["problems"], json!([]));
    };

    for corrupt in CORRUPTIONS {
        minion.kill();
        chunk_files(&master).iter().for_each(|path| corrupt(path));
        assert_right_or_refused(&master);
        // With the index gone too, nothing is left to answer from.
        segments(&master).iter().for_each(|path| CORRUPTIONS[3](path));
        master.brine(&["-G", "colour:red", "--preview-target"]).fails(1, "is damaged");
        assert_right_or_refused(&master);
        recover(&master, &mut minion);
    }

    minion.kill();
    master.kill();
    corrupt_file(&chunk_files(&master)[0]);
    fs::remove_dir_all(index_dir(&master)).unwrap();
    master.start();
    for outcome in ask_all(&master) {
        outcome.fails(1, "type vm of minion edge is damaged");
    }
    master.brine(&["-G", "colour:red", "test.ping"]).fails(1, "is damaged");
    assert_eq!(master.preview(&["-C", "not M@edge"]), ["other"]);
    recover(&master, &mut minion);
}

#[test]
fn on_a_ring_the_other_owner_answers_for_a_damaged_index() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<2>(json!({"cluster_cache_routing": {"resource_grains": "ring"}}));
    let _minion = with_vms(&fleet, &masters[0]);
    masters[1].wait_for_count(json!({"vm": VMS}));
    let right = answers(&masters[0]);
    for harmed in [&masters[..1], &masters[..]] {
        harmed.iter().flat_map(segments).for_each(|path| CORRUPTIONS[3](&path));
        masters.iter().for_each(|master| assert_eq!(answers(master), right));
    }
}
