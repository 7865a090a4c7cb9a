//! Violates each guarantee on purpose, without telling the checker, to show that it notices.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::JoinHandle;
use std::time::Duration;

use brine_harness::{Daemon, Master, Outcome, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::testbed::Testbed;
use crate::workload::Workload;

/// A guest whose key is in the saved copy of each daemon's disk.
pub(crate) struct Saved(String);

pub(crate) fn save(testbed: &mut Testbed, workload: &Workload) -> Saved {
    let guest = wait_for("a guest", || workload.admit_guest(0));
    crate::healing::wait(workload, Duration::from_secs(30));
    while_stopped(testbed, |daemon| copy(&daemon.data_dir(), &saved_dir(daemon)));
    wait_until("a quorum", || testbed.masters[0].answer(&["cluster.members"])["ready"] == true);
    Saved(guest)
}

pub(crate) fn violate_all(testbed: &mut Testbed, workload: &Workload, Saved(guest): Saved) {
    let (master, minion) = (&workload.masters[0], &workload.minions[0]);
    workload.delete_guest(&guest, master);
    // Roll back every disk, which loses acknowledged data and restores the deleted key.
    while_stopped(testbed, |daemon| copy(&saved_dir(daemon), &daemon.data_dir()));
    crate::healing::wait(workload, Duration::from_secs(30));
    workload.try_sign_on(&guest, 0);

    let number = workload.next_number();
    for _ in 0..2 {
        workload.send_event(minion, number);
        workload.run_job(master, &minion.id, number);
        workload.start_run(master, "steps", &minion.id, number);
    }
    crate::healing::wait(workload, Duration::from_secs(10));
    workload.start_run(master, "endless", &minion.id, workload.next_number());
    workload.commit_pillar(master, 1, false);
    workload.read_pillar(minion);

    // Partition a master permanently, so that it misses an inventory, and mix two versions in that
    // inventory.
    testbed.mesh.isolate(&testbed.masters[2]);
    testbed
        .links
        .iter()
        .filter(|(name, _)| name.ends_with("m3"))
        .for_each(|(_, relay)| relay.cut());
    workload.register(minion, workload.write_inventory(minion, 5), master);
    workload.count(master);

    let last = testbed.minions.last_mut().expect("there are three or more");
    kill(Pid::from_raw(last.pid() as i32), Signal::SIGKILL).expect("it is running");
    wait_until("its end", || last.has_died());
}

/// Leaks the master's disk space and file descriptors steadily for `length`.
pub(crate) fn leak(master: &Master, length: Duration) -> JoinHandle<Vec<TcpStream>> {
    const STEPS: u32 = 120;
    let mut file = File::create(master.data_dir().join("leak")).expect("the file is made");
    let address = master.address();
    let step = move |_| {
        std::thread::sleep(length / STEPS);
        file.write_all(&vec![0; 512 << 10]).expect("the disk has room");
        TcpStream::connect(address).expect("a soak leaves the master running")
    };
    std::thread::spawn(move || (0..STEPS).map(step).collect())
}

fn while_stopped(testbed: &mut Testbed, each: impl Fn(&Daemon)) {
    testbed.daemons().for_each(Daemon::kill);
    testbed.daemons().for_each(|daemon| each(daemon));
    testbed.daemons().for_each(Daemon::start);
}

fn saved_dir(daemon: &Daemon) -> PathBuf {
    daemon.dir().join("saved")
}

/// Removes the `stamp` file, so the master cannot tell that the data is a copy, as with a disk
/// snapshot.
fn copy(from: &Path, to: &Path) {
    let script = r#"mkdir -p "$1" && find "$1" -mindepth 1 -delete && cp -a "$0/." "$1" && rm -f "$1/stamp""#;
    Outcome::of(Command::new("sh").args(["-c", script]).arg(from).arg(to)).ok();
}
