//! Another member goes on with a batch whose master is dead or cut off.

use std::fs;
use std::time::UNIX_EPOCH;

use brine_harness::{Mesh, previous_release, wait_for_equal_digests};

use super::*;

/// A command that notes its start and end on each minion, and blocks until that minion is let go.
struct Gates(PathBuf);

impl Gates {
    fn new(fleet: &Fleet, name: &str) -> Self {
        Self(fleet.write(name, ""))
    }

    fn command(&self) -> String {
        let notes = self.0.display();
        format!(
            "echo +$ID >>{notes}; while [ -e {notes} ] && [ ! -e {notes}.$ID ]; do sleep 0.02; done; \
             echo -$ID >>{notes}; touch {notes}.ended-$ID; echo $ID; exit $(cat {notes}.$ID)"
        )
    }

    fn open(&self, id: &str, retcode: u8) {
        fs::write(self.0.with_extension("new"), retcode.to_string()).unwrap();
        fs::rename(self.0.with_extension("new"), self.0.with_extension(id)).unwrap();
    }

    fn notes(&self) -> Vec<String> {
        fs::read_to_string(&self.0).unwrap().lines().map(str::to_owned).collect()
    }

    fn started(&self) -> String {
        let mut ids = self.notes();
        ids.sort();
        ids.iter().filter_map(|note| note.strip_prefix('+')).collect()
    }

    #[track_caller]
    fn wait_for(&self, started: &str) {
        wait_until(&format!("{started} to start"), || self.started() == started);
    }

    fn most_at_once(&self) -> usize {
        let notes = self.notes();
        let running =
            |end: usize| 2 * notes[..end].iter().filter(|it| it.starts_with('+')).count() - end;
        (0..=notes.len()).map(running).max().unwrap()
    }

    /// In seconds since 1970.
    fn ended_at(&self, id: &str) -> f64 {
        let file = self.0.with_extension(format!("ended-{id}"));
        let time = file.metadata().unwrap().modified().unwrap();
        time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
    }
}

fn minion(fleet: &Fleet, id: &str, masters: &[&Master], is_previous_release: bool) -> Minion {
    let mut minion = fleet.prepare_minion(id, masters, json!({}));
    minion.set_env("ID", id);
    minion.use_previous_release(is_previous_release);
    minion.start();
    wait_until("the minion", || masters[0].brine(&[id, "test.ping"]).code == 0);
    minion
}

#[test]
fn a_dead_masters_batches_go_on_with_their_size_failhard_and_cancellation() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster::<3>(json!({}));
    let [_a, _b, _c, _d, mut e] =
        ["a", "b", "c", "d", "e"].map(|id| minion(&fleet, id, &[&m1, &m2], id == "a"));
    let [failing, cancelled, lost] =
        ["failing", "cancelled", "lost"].map(|it| Gates::new(&fleet, it));
    let jids = [
        start(&m1, &["-b2", "--failhard", "-L", "a,b,c,d", "cmd.run", &failing.command()]),
        start(&m1, &["-b1", "-L", "b,c", "cmd.run", &cancelled.command()]),
        start(&m1, &["-b1", "e", "cmd.run", &lost.command()]),
    ];
    failing.wait_for("ab");
    cancelled.wait_for("b");
    lost.wait_for("e");

    m1.kill();
    m2.run(&["jobs.cancel", &jids[1]]);
    cancelled.open("b", 0);
    e.kill();
    e.start();
    // One target returns while the batch has no master, and one only to its successor.
    failing.open("b", 0);
    failing.wait_for("abc");
    failing.open("a", 3);
    let stopped = json!({"a": "returned", "b": "returned", "c": "running", "d": "expired"});
    wait_for_states(&m3, &jids[0], stopped);
    failing.open("c", 0);

    m1.start();
    for master in [&m1, &m2, &m3] {
        let states = json!({"a": "returned", "b": "returned", "c": "returned", "d": "expired"});
        wait_for_states(master, &jids[0], states);
        wait_for_states(master, &jids[1], json!({"b": "returned", "c": "expired"}));
        wait_for_states(master, &jids[2], json!({"e": "lost"}));
        master.wait_for_answer(&["status"], |status| status["jobs"]["open"] == 0);
        let returns = master.run(&["--out=json", "jobs.lookup_jid", &jids[0]]).json();
        assert_eq!([&returns["a"], &returns["b"], &returns["c"]], ["a", "b", "c"]);
    }
    assert_eq!([&failing, &cancelled, &lost].map(Gates::started), ["abc", "b", "e"]);
    assert_eq!(failing.most_at_once(), 2);
    wait_for_equal_digests(&[&m1, &m2, &m3]);
}

#[test]
fn a_master_that_is_cut_off_and_its_successor_run_each_target_once_and_the_client_gets_all() {
    let fleet = Fleet::new();
    let mut masters = fleet.prepare_cluster::<3>(json!({}));
    let mesh = Mesh::start(&fleet, &mut masters);
    let [m1, m2, m3] = &masters;
    // Both sides can reach a and b, and only the successor can reach c.
    let [_a, b] = ["a", "b"].map(|id| minion(&fleet, id, &[m1, m2], false));
    // As if its disk were full, b can keep the job's key only in memory.
    fs::create_dir(b.data_dir().join("reactions.redb")).unwrap();
    let _c = minion(&fleet, "c", &[m2], false);
    wait_until("the relay", || m1.brine(&["c", "test.ping"]).code == 0);
    let gates = Gates::new(&fleet, "gates");
    let flags = ["--static", "--out=json", "-t10", "-b1", "--batch-wait=4", "*", "cmd.run"];
    let client = spawn(m1, &[&flags[..], &[gates.command().as_str()]].concat());
    gates.wait_for("a");

    mesh.isolate(m1);
    ["a", "b"].iter().for_each(|id| gates.open(id, 0));
    wait_until("the end of b", || gates.notes().len() >= 4);
    wait_until("the takeover", || (m2.log() + &m3.log()).contains("has taken over job"));
    mesh.heal();
    gates.open("c", 0);
    assert_eq!(finish(client).ok().json(), json!({"a": "a", "b": "b", "c": "c"}));
    assert_eq!(gates.notes(), ["+a", "-a", "+b", "-b", "+c", "-c"]);
    assert!(gates.ended_at("b") - gates.ended_at("a") > 3.9);
}

#[test]
fn a_batch_goes_on_without_a_quorum_even_after_a_restart() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.cluster::<3>(json!({}));
    let _minions = ["a", "b", "c"].map(|id| minion(&fleet, id, &[&m1], false));
    let gates = Gates::new(&fleet, "gates");
    let jid = &start(&m1, &["-b1", "*", "cmd.run", &gates.command()]);
    gates.wait_for("a");

    m2.kill();
    m3.kill();
    m1.kill();
    m1.start();
    gates.open("a", 0);
    gates.wait_for("ab");
    m1.run(&["jobs.cancel", jid]).ok();
    gates.open("b", 0);
    // Without a quorum it cannot know that no other member has started c.
    wait_for_states(&m1, jid, json!({"a": "returned", "b": "returned", "c": "lost"}));
    assert_eq!(gates.notes(), ["+a", "-a", "+b", "-b"]);
}
