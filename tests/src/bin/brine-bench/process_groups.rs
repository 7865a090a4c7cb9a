//! What a service costs when it is many processes, as Salt's are.

use std::fs;
use std::time::Duration;

use brine_tests::harness::wait_until;

use crate::measure::{Peak, bytes_in};

/// Adding up a PSS walks every page, so it is done seldom.
const SAMPLE_PERIOD: Duration = Duration::from_millis(500);

/// The ids of their leaders.
pub(crate) struct ProcessGroups(pub(crate) Vec<u32>);

impl ProcessGroups {
    /// The sum of their PSS, in which a shared page counts once at most.
    pub(crate) fn memory(&self) -> f64 {
        let pss = |(pid, _)| bytes_in(&format!("/proc/{pid}/smaps_rollup"), "Pss:");
        self.members().filter_map(pss).sum()
    }

    pub(crate) fn watch_memory(self) -> Peak {
        Peak::of(SAMPLE_PERIOD, move || Some(self.memory()))
    }

    /// Waits until none is running or ready to run, in several looks in a row.
    pub(crate) fn wait_for_rest(&self) {
        let mut calm_looks = 0;
        wait_until("the processes to come to rest", || {
            let is_busy = self.members().any(|(_, state)| state == "R" || state == "D");
            calm_looks = if is_busy { 0 } else { calm_looks + 1 };
            calm_looks == 5
        });
    }

    /// The id and the state of each.
    fn members(&self) -> impl Iterator<Item = (u32, String)> {
        fs::read_dir("/proc").expect("it is mounted").flatten().filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let mut fields = stat.rsplit_once(") ")?.1.split(' ');
            let (state, group) = (fields.next()?, fields.nth(1)?.parse().ok()?);
            self.0.contains(&group).then(|| (pid, state.to_owned()))
        })
    }
}
