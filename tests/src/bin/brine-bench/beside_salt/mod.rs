//! The same work for Brine and for Salt, at sizes that Salt can finish.

mod cluster;
mod minions;
mod resources;

use crate::Sizes;
use crate::jobs::check_pings;
use crate::measure::{repeat_within, run_within};
use crate::report::Report;
use crate::salt::{PROGRAMS, Salt};

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let Some(version) = Salt::version() else {
        return report.note(format!("Salt is left out, because `{PROGRAMS}` is not set."));
    };
    let limit = sizes.salt_limit.as_secs();
    report.note(format!("This is {version}. A step is stopped after {limit} s."));
    resources::measure(sizes, report);
    minions::measure(sizes, report);
    cluster::measure(sizes, report);
}

/// The seconds of whole commands, to which exactly these ids have answered `True`.
fn ping(salt: &Salt, target: &str, ids: &[String], runs: usize, sizes: &Sizes) -> Vec<f64> {
    let [seconds] = repeat_within(runs, || {
        let mut command = salt.command("salt");
        // With less patience it would send a second job, to ask after the first.
        command.args(["-t", "600", "-C", target, "test.ping", "--out=txt"]);
        let run = run_within(command, sizes.salt_limit)?;
        check_pings(run.outcome, ids);
        Some([run.seconds])
    });
    seconds
}
