//! Runs the same workloads on Brine and Salt, at sizes that Salt can finish.

mod cluster;
mod minions;
mod resources;

use crate::Sizes;
use crate::jobs::check_pings;
use crate::measure::{run_with_timeout, try_repeat};
use crate::report::Report;
use crate::salt::{SALT_DIR_VAR, Salt};

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let Some(version) = Salt::version() else {
        return report.note(format!("Salt is left out, because `{SALT_DIR_VAR}` is not set."));
    };
    let limit = sizes.salt_limit.as_secs();
    report.note(format!("This is {version}. A step is stopped after {limit} s."));
    resources::measure(sizes, report);
    minions::measure(sizes, report);
    cluster::measure(sizes, report);
}

/// Times whole `salt test.ping` commands, and checks that exactly `ids` answer `True`.
fn ping(salt: &Salt, target: &str, ids: &[String], runs: usize, sizes: &Sizes) -> Vec<f64> {
    let [seconds] = try_repeat(runs, || {
        let mut command = salt.command("salt");
        // With a shorter timeout, `salt` would send a second job to poll for the first.
        command.args(["-t", "600", "-C", target, "test.ping", "--out=txt"]);
        let run = run_with_timeout(command, sizes.salt_limit)?;
        check_pings(run.outcome, ids);
        Some([run.seconds])
    });
    seconds
}
